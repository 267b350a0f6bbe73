"""Each private name of a dependency that kseq uses still exists, and is used in kseq/private alone."""

import ast
import functools
import pkgutil
import re

import keras
import pytest
import tensorflow as tf
from source_tree import SOURCE, imported_by

PRIVATE = {name: tree for name, tree in SOURCE.items() if name.startswith("kseq.private.")}
INNER_MODULE = re.compile(
    r"keras\.src|tensorflow\.(python|compiler|lite\.python|core)|jax\.(_src|core|extend|interpreters)"
)
OF_PYTHON = {"_replace", "_make", "_fields", "_asdict", "_exit"}


@functools.cache
def model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


def concrete():
    return tf.function(lambda: tf.constant(0)).get_concrete_function()


# Something that should have each attribute. A public one is listed if its owner is private.
OWNERS = [
    (model, "_flatten_layers _layers _functional _trainable _track_trackable _aggregate_additional_loss"),
    (model, "_build_shapes_dict _trainable_variables _non_trainable_variables _seed_generators"),
    (lambda: keras.layers.Layer, "_assert_input_compatibility _open_name_scope"),
    (lambda: keras.layers.Lambda(abs), "_output_shape"),
    (lambda: keras.layers.LSTM, "inner_loop"),
    (lambda: keras.Variable(0.0), "_autocast"),
    (lambda: model()._functional, "_run_through_graph"),
    (lambda: model().inputs[0], "_keras_history"),
    (lambda: model().layers[0], "_outbound_nodes"),
    (lambda: keras.src.backend, "compute_output_spec"),
    (lambda: pkgutil.resolve_name("tf2onnx.optimizer:"), "_get_optimizers"),
    (tf.Graph, "_as_graph_def _get_function"),
    (concrete, "_call_flat _inference_function"),
    (lambda: concrete()._inference_function, "_call_options"),
]
ATTRIBUTES = {name: owner for owner, names in OWNERS for name in names.split()}


def foreign_attributes(tree):
    """Underscored attributes that a module reads, sets or names in a string, and does not define itself."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {n.attr for n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    pieces = {id(piece) for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
    used = {node.attr for node in attributes}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and id(node) not in pieces}
    return own, {name for name in used if re.fullmatch(r"_[a-zA-Z]\w+", str(name))} - OF_PYTHON


@pytest.mark.parametrize(
    "name", sorted({t for tree in PRIVATE.values() for t in imported_by(tree) if INNER_MODULE.match(t)})
)
def test_an_imported_name_exists(name):
    module, _, member = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(f"{module}:"), member)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_exists(name):
    assert hasattr(ATTRIBUTES[name](), name)


def test_every_patched_function_is_defined_where_it_is_patched():
    from kseq.private import keras as of_keras
    from kseq.private import tensorflow as of_tensorflow

    constants = (vars(of_keras) | vars(of_tensorflow)).items()
    patched = [value for name, value in constants if name.isupper() and isinstance(value, tuple)]
    patched.remove(of_tensorflow.NAMES_OF_A_TRACE)
    patched += [*of_keras.without_cudnn(), *of_keras.fewer_checks(), *of_keras.all_in_float32()]
    assert len(patched) > 15
    assert [(owner, name) for owner, name in patched if name not in vars(owner)] == []


def test_every_private_attribute_is_checked_above():
    used = {
        name
        for tree in PRIVATE.values()
        for name in foreign_attributes(tree)[1] - foreign_attributes(tree)[0]
    }
    # These are only looked for: nothing breaks when one is gone.
    optional = {"_can_attempt_fused", "_lower_using_switch_merge", "_XlaMustCompile", "_noinline", "_src"}
    optional |= {"_gradient_op_type", "_user_specified_name", "_class", "_output_shapes"}
    assert used - optional == {name for name in ATTRIBUTES if name.startswith("_")}


def test_no_other_module_uses_a_private_name():
    others = {name: tree for name, tree in SOURCE.items() if name not in PRIVATE}
    ours = {name for tree in others.values() for name in foreign_attributes(tree)[0]} - set(ATTRIBUTES)
    found = [(name, used) for name, tree in others.items() for used in foreign_attributes(tree)[1] - ours]
    for name, tree in others.items():
        dotted = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        found += [(name, used) for used in (*imported_by(tree), *dotted) if INNER_MODULE.match(used)]
    assert found == []
