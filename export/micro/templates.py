"""The C and C++ text of a header."""

from string import Template

# Headers of any two releases may meet in one program. So what stands under a shared guard never changes,
# and a new version of it gets a new guard and new names.
HEADER = Template("""\
/* A model for TFLite Micro, written by kseq. The next export replaces this file. */
#ifndef ${NAME}_MODEL_H_
#define ${NAME}_MODEL_H_

/* It is valid as C and as C++. In C++, where Micro's headers can be found, it runs the model:
 *
 *   static ${name}_runner runner;
 *   runner.reset();  // At the start of each stream.
 *   runner.step(${arguments});
 */

#include <stdint.h>

#ifndef KSEQ_TYPES_
#define KSEQ_TYPES_
/* A value is scale * (stored - zero_point). A scale of 0 marks values that are stored as they are. */
typedef struct {
  const char* name;
  int index; /* For interpreter.input(index) or interpreter.output(index). */
  int count; /* Values. */
  int bytes;
  float scale;
  int zero_point;
} KseqTensor;

/* After each call, save the bytes of output `output`. Before the next, copy them to input `input`. */
typedef struct {
  const char* name;
  int input;
  int output;
  int offset; /* Into the saved state. */
  int bytes;
  float scale;
  int zero_point;
} KseqState;

#ifdef __cplusplus
#define KSEQ_ALIGNED alignas(16)
#else
#define KSEQ_ALIGNED _Alignas(16)
#endif
#endif

/* Measured with the reference kernels on a 64-bit machine. Optimized kernels may want more: define it before
 * including this file. */
#ifndef ${NAME}_ARENA_SIZE
#define ${NAME}_ARENA_SIZE ${arena}
#endif

/* For tflite::MicroMutableOpResolver<${NAME}_OPERATOR_COUNT>. */
#define ${NAME}_OPERATOR_COUNT ${operator_count}
#define ${NAME}_REGISTER_OPERATORS(resolver) \\
  do { \\
${operators}
  } while (0)

${types}

#define ${NAME}_INPUT_COUNT ${input_count}
static const KseqTensor ${name}_inputs[] = {
${inputs}
};

#define ${NAME}_OUTPUT_COUNT ${output_count}
static const KseqTensor ${name}_outputs[] = {
${outputs}
};

/* The values that each input and output holds in one call. */
${sizes}
${pacing}
#define ${NAME}_STATE_COUNT ${state_count}
static const KseqState ${name}_states[] = {
${states}
};

#define ${NAME}_STATE_BYTES ${state_bytes}
static const unsigned char ${name}_initial_state[${state_room}] = {
${initial_state}
};

#define ${NAME}_MODEL_CHECKSUM ${checksum}
#define ${NAME}_MODEL_BYTES ${size}
KSEQ_ALIGNED static const unsigned char ${name}_model[] = {
${model}
};

#if defined(__cplusplus) && defined(__has_include) && !defined(KSEQ_RUNNER)
#if __has_include("tensorflow/lite/micro/micro_interpreter.h")
#define KSEQ_RUNNER 1
#endif
#endif

#if defined(__cplusplus) && defined(KSEQ_RUNNER) && KSEQ_RUNNER
extern "C++" {
#include <math.h>
#include <string.h>

#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

#ifndef KSEQ_LOOP_1_
#define KSEQ_LOOP_1_
namespace kseq_loop_1 {

/* By its bits, since -ffast-math takes `value != value` to be false. */
inline bool is_nan(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits & 0x7fffffffu) > 0x7f800000u;
}
template <class Whole>
bool is_nan(Whole) {
  return false;
}

/* To the nearest code, and halves to the even one. NaN counts as 0. What is out of range takes an end. */
template <class Code>
void encode(const float* values, const KseqTensor& port, Code lowest, Code highest, void* tensor) {
  for (int i = 0; i < port.count; i++) {
    const float level = (is_nan(values[i]) ? 0.0f : rintf(values[i] / port.scale)) +
                        static_cast<float>(port.zero_point);
    static_cast<Code*>(tensor)[i] = level <= static_cast<float>(lowest)    ? lowest
                                    : level >= static_cast<float>(highest) ? highest
                                                                           : static_cast<Code>(level);
  }
}

template <class Code>
void decode(const void* tensor, const KseqTensor& port, float* values) {
  for (int i = 0; i < port.count; i++) {
    const float level = static_cast<float>(static_cast<const Code*>(tensor)[i]);
    values[i] = (level - static_cast<float>(port.zero_point)) * port.scale;
  }
}

/* Micro's GATHER reads outside its table without a word. */
template <class Id>
bool are_rows(const Id* ids, const KseqTensor& port, int32_t rows) {
  for (int i = 0; i < port.count; i++)
    if (is_nan(ids[i]) || ids[i] < Id() || static_cast<double>(ids[i]) >= rows) return false;
  return true;
}

}  // namespace kseq_loop_1
#endif

namespace {  // Like the arrays above, so that two source files may hold two models of one name.

/* One stream. It holds the arena, so make it static or global. */
class ${name}_runner {
 public:
  ${name}_runner() : interpreter_(tflite::GetModel(${name}_model), resolver_, arena_, sizeof arena_) {
    ${NAME}_REGISTER_OPERATORS(resolver_);
  }
  ${name}_runner(const ${name}_runner&) = delete;
  ${name}_runner& operator=(const ${name}_runner&) = delete;

  /* Starts a new stream. False if Micro cannot start, as when ${NAME}_ARENA_SIZE is too small for it. */
  bool reset() {
    memcpy(state_, ${name}_initial_state, sizeof state_);
    if (!tried_) ready_ = interpreter_.AllocateTensors() == kTfLiteOk;
    tried_ = true;
    return ready_;
  }

  /* One call of the model. Pass nullptr for an output that is not wanted. False if an id is not in its table
   * or Micro fails: the state and the outputs are then as they were.
${described}
   */
  bool step(${parameters}) {
    if (!(tried_ ? ready_ : reset())) return false;
${feed}
    if (interpreter_.Invoke() != kTfLiteOk) return false;
${collect}
    return true;
  }

 private:
  void* in(int index) { return interpreter_.input(static_cast<size_t>(index))->data.raw; }
  const void* out(int index) { return interpreter_.output(static_cast<size_t>(index))->data.raw; }

  alignas(16) uint8_t arena_[${NAME}_ARENA_SIZE];
  uint8_t state_[sizeof ${name}_initial_state];  // Micro reuses the memory of inputs for outputs.
  tflite::MicroMutableOpResolver<${NAME}_OPERATOR_COUNT> resolver_;
  tflite::MicroInterpreter interpreter_;
  bool tried_ = false, ready_ = false;
};

}  // namespace
}  // extern "C++"
#endif

#elif ${NAME}_MODEL_CHECKSUM != ${checksum}
#error "The header of another model with this file name is already included. Export one under a new name."
#endif
""")
