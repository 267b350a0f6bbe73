import { compose, load } from "./composer.js";
import { play } from "./sound.js";

const form = document.querySelector("form");
const canvas = document.querySelector("canvas");
const status = document.querySelector("[role=status]");
const playhead = document.querySelector("#playhead");
let model, audio, sweep;

function draw(notes, steps) {
  const pitches = notes.map((note) => note.pitch);
  const [low, high] = [Math.min(60, ...pitches) - 2, Math.max(60, ...pitches) + 2];
  const [width, height] = [canvas.width / steps, canvas.height / (high - low + 1)];
  const pen = canvas.getContext("2d");
  for (let pitch = low; pitch <= high; pitch++) {
    pen.fillStyle = [1, 3, 6, 8, 10].includes(pitch % 12) ? "#f0f2f5" : "white";
    pen.fillRect(0, (high - pitch) * height, canvas.width, height + 1);
  }
  pen.fillStyle = "#1f77b4";
  for (const { pitch, start, end } of notes) {
    pen.fillRect(start * width, (high - pitch) * height, Math.max((end - start) * width - 2, 1), height - 1);
  }
}

function stop() {
  audio?.close();
  sweep?.cancel();
  audio = undefined;
  form.stop.disabled = true;
}

async function composeAndPlay() {
  stop();
  audio = new AudioContext(); // Browsers allow sound only straight after a click.
  const steps = form.beats.valueAsNumber * model.ids.steps_per_beat;
  const stepSeconds = 60 / form.tempo.valueAsNumber / model.ids.steps_per_beat;
  const began = performance.now();
  const notes = await compose(model, steps, form.temperature.valueAsNumber);
  status.textContent = `Composed ${notes.length} notes in ${Math.round(performance.now() - began)} ms.`;
  draw(notes, steps);
  play(audio, notes, stepSeconds);
  const ends = { left: ["0%", "100%"], visibility: ["visible", "visible"] };
  sweep = playhead.animate(ends, { duration: 1000 * steps * stepSeconds, endDelay: 500 });
  sweep.onfinish = stop;
  form.stop.disabled = false;
}

async function attempt(work) {
  form.compose.disabled = true;
  try {
    await work();
  } catch (error) {
    status.textContent = `Error: ${error.message}`;
  }
  form.compose.disabled = !model;
}

form.stop.onclick = stop;
form.onsubmit = (event) => {
  event.preventDefault();
  attempt(composeAndPlay);
};
attempt(async () => {
  model = await load(new URLSearchParams(location.search).get("model") ?? "../../out/demo");
  status.textContent = "Ready.";
});
