// Runs the composer that examples/music.py exports. Its tokens are described in examples/composer.py.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

ort.env.wasm.numThreads = 1; // One note is too little work to share.

export async function load(folder) {
  const get = async (name) => {
    const response = await fetch(`${folder}/${name}`);
    if (!response.ok) throw new Error(`${folder}/${name} is missing. Run "make demo" first.`);
    return response;
  };
  const ids = await (await get("composer.json")).json();
  const session = await ort.InferenceSession.create(await (await get("composer.onnx")).arrayBuffer());
  return { ids, session };
}

// A function from a token to the logits of the next. State starts at zero, and each state_out_ output
// is the next call's state_in_ input.
export function stream(session) {
  const state = {};
  for (const { name, shape } of session.inputMetadata) {
    if (!name.startsWith("state_in_")) continue;
    state[name] = new ort.Tensor(new Float32Array(shape[1]), [1, shape[1]]);
  }
  return async (token) => {
    const outputs = await session.run({ tokens: new ort.Tensor(Int32Array.of(token), [1, 1]), ...state });
    for (const name in state) state[name] = outputs[name.replace("state_in_", "state_out_")];
    return outputs.output_0.data;
  };
}

// The largest logit after Gumbel noise is a draw from their softmax.
function sample(logits, temperature, allowed) {
  const noisy = logits.map((logit, token) =>
    allowed(token) ? logit - temperature * Math.log(-Math.log(Math.random())) : -Infinity,
  );
  return noisy.indexOf(Math.max(...noisy));
}

// Notes as {pitch, start, end}, in steps.
export async function compose({ ids, session }, steps, temperature) {
  const next = stream(session);
  const notes = [];
  let unread = ids.start;
  let before = new Map();
  for (let step = 0; step < steps; step++) {
    const repeated = new Map(); // For each key of this step, whether it is struck again.
    let key = ids.first_key - 1;
    let token = ids.next_step;
    const allowed = (id) => id > key || id === ids.next_step || (id === ids.again && token >= ids.first_key);
    while ((token = sample(await next(unread), temperature, allowed)) !== ids.next_step) {
      key = Math.max(key, token);
      repeated.set(key, token === ids.again);
      unread = token;
    }
    const sounding = new Map();
    for (const [key, again] of repeated) {
      let note = again ? undefined : before.get(key);
      if (!note) notes.push((note = { pitch: key - ids.first_key + ids.lowest_pitch, start: step }));
      note.end = step + 1;
      sounding.set(key, note);
    }
    before = sounding;
    const left = steps - step - 1;
    unread = left < ids.countdown_steps ? ids.first_countdown + left : ids.next_step;
  }
  return notes;
}
