"""Generates `parallel(function, argument, tasks)`, which calls function(argument, task) for each task.

The caller and `tasks - 1` new threads claim tasks as they come free. So a thread that starts late, or cannot
start, holds nothing up, and nothing lives on between calls to be shared by callers or lost in a fork.
"""

import os

from llvmlite import ir

from kseq.engine.cpu.code import I32, WORD, Code, Int, Number, Words, c_function

_FUNCTION, _ARGUMENT, _TASKS, _NEXT_TASK, _CPUS = range(5)  # The words of a call. The CPU set comes last.
# The words of a thread's ticket. It is on the heap, and whoever comes second to take it frees it.
_CALL, _THREAD, _TAKEN, _DONE = range(4)

_CPU_SET_BYTES = 128
_ATTRIBUTE_WORDS = 16  # More than a pthread_attr_t takes anywhere
_POLLS = 300  # The caller yields this often before it sleeps, because waking takes longer than a short wait.
_HAS_AFFINITY = hasattr(os, "sched_setaffinity")


def write_parallel(module: ir.Module) -> None:
    worker = _write_worker(module)
    code = Code(module, "parallel", 3)
    tasks = code.args[_TASKS]
    call = code.array(_CPUS + _CPU_SET_BYTES // WORD)
    call[_FUNCTION], call[_ARGUMENT], call[_TASKS] = code.args
    call[_NEXT_TASK] = 0
    with code.when(tasks < 2):
        _claim_tasks(code, call)
        code.finish()

    attributes, tickets, started = code.array(_ATTRIBUTE_WORDS).address, code.array(tasks), code.variable(0)
    _c(code, "pthread_attr_init", attributes)
    if _HAS_AFFINITY:
        _keep_off_this_cpu(code, call, attributes)
    with code.loop(1, tasks):
        ticket = Words(code.call(c_function("malloc"), 4 * WORD))
        with code.when(ticket.address.differs(0)):
            ticket[_CALL], ticket[_TAKEN], ticket[_DONE] = call.address, 0, 0
            handle = ticket.address + _THREAD * WORD
            error = _c(code, "pthread_create", handle, attributes, code.address_of(worker), ticket.address)
            tickets[started.get()] = ticket.address
            started.add(code.choose(error.equals(0), 1, 0))
            with code.when(error.differs(0)):
                _c(code, "free", ticket.address)
    _c(code, "pthread_attr_destroy", attributes)
    _claim_tasks(code, call)
    with code.loop(0, started.get()) as index:
        _wait_for(code, Words(tickets[index]))
    code.finish()


def _c(code: Code, name: str, *args: Number) -> Int:
    return code.call(c_function(name), *args, result=I32)


def _claim_tasks(code: Code, call: Words) -> None:
    with code.loop(0, call[_TASKS]):
        task = call.atomic("add", _NEXT_TASK, 1)
        with code.when(task < call[_TASKS]):
            code.call(call[_FUNCTION], call[_ARGUMENT], task)


def _keep_off_this_cpu(code: Code, call: Words, attributes: Int) -> None:
    """TensorFlow's idle threads spin, so Linux may see no free CPU and queue a thread behind its maker."""
    allowed, others = call.address + _CPUS * WORD, code.array(_CPU_SET_BYTES // WORD)
    code.call(c_function("memset"), allowed, 0, _CPU_SET_BYTES)
    error, cpu = _c(code, "sched_getaffinity", 0, _CPU_SET_BYTES, allowed), _c(code, "sched_getcpu")
    with code.when(error.equals(0)), code.when(cpu < 8 * _CPU_SET_BYTES):
        code.call(c_function("memcpy"), others.address, allowed, _CPU_SET_BYTES)
        others[cpu // 64] &= -1 - (1 << cpu % 64)
        _c(code, "pthread_attr_setaffinity_np", attributes, _CPU_SET_BYTES, others.address)


def _write_worker(module: ir.Module) -> Code:
    code = Code(module, "worker", 1)
    ticket = Words(code.args[0])
    with code.when(ticket.atomic("xchg", _TAKEN, 1).differs(0)):  # The call has ended.
        code.finish(_c(code, "free", ticket.address))
    call = Words(ticket[_CALL])
    if _HAS_AFFINITY:
        _c(code, "sched_setaffinity", 0, _CPU_SET_BYTES, call.address + _CPUS * WORD)
    _claim_tasks(code, call)
    ticket.atomic("xchg", _DONE, 1)
    code.finish()
    return code


def _wait_for(code: Code, ticket: Words) -> None:
    thread = ticket[_THREAD]
    with code.either(ticket.atomic("xchg", _TAKEN, 1).equals(0)) as (never_started, started):
        with never_started:
            _c(code, "pthread_detach", thread)
        with started:
            with code.loop(0, _POLLS), code.when(ticket.atomic("add", _DONE, 0).equals(0)):
                _c(code, "sched_yield")
            done = ticket.atomic("add", _DONE, 0).differs(0)
            code.call(code.choose(done, c_function("pthread_detach"), c_function("pthread_join")), thread, 0)
            _c(code, "free", ticket.address)
