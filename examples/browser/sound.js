// Schedules notes ({pitch, start, end}, in steps) on a Web Audio context, as plucked tones.
export function play(audio, notes, stepSeconds) {
  const output = new DynamicsCompressorNode(audio); // Thick chords must not clip.
  output.connect(audio.destination);
  for (const { pitch, start, end } of notes) {
    const [on, off] = [start, end].map((step) => audio.currentTime + step * stepSeconds);
    const tone = new OscillatorNode(audio, { type: "triangle", frequency: 440 * 2 ** ((pitch - 69) / 12) });
    const level = new GainNode(audio, { gain: 0 });
    level.gain.setTargetAtTime(0.15, on, 0.004).setTargetAtTime(0, on + 0.015, 1.2).setTargetAtTime(0, off, 0.04);
    tone.connect(level).connect(output);
    tone.start(on);
    tone.stop(off + 0.3);
  }
}
