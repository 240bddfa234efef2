// Uses two exported models in one program, as a C++ user would. It prints nothing unless something is wrong.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tactica_decoder.hpp"
#include "tactica_mixed.hpp"

#define EXPECT(...) ((__VA_ARGS__) ? (void)0 : (std::printf("line %d: %s\n", __LINE__, #__VA_ARGS__), std::exit(1)))

using tactica_mixed::Context;
using tactica_mixed::Shape;

template <class Call>
bool fails(tactica_status status, const char *words, Call call) {
  try {
    call();
  } catch (const tactica_mixed::Error &error) {
    if (error.status == status && std::string(error.what()).find(words) != std::string::npos) return true;
    std::printf("%d: %s\n", error.status, error.what());
  }
  return false;
}

void give(Context &context, int rows, float value, int64_t pick = 0, int64_t count = 3) {
  context.set_input_shape("x", {rows, 8});
  context.set_input_shape("picks", {1});
  context.set_input_shape("extra", {rows});
  context.upload("x", std::vector<float>(rows * 8, value));
  context.upload("picks", std::vector<int64_t>{pick});
  context.upload("count", std::vector<int64_t>{count});
  context.upload("extra", std::vector<float>(rows, 1));
}

void run_and_check(Context &context, int rows, float value) {
  give(context, rows, value);
  context.enqueue();
  EXPECT(context.download<float>("sum") == std::vector<float>(rows, 1 + 8 * value));
  EXPECT(context.result_shape("where") == Shape({2, value > 0 ? rows * 8 : 0}));
}

void shapes_and_addresses(Context context) {
  EXPECT(fails(TACTICA_BAD_SHAPE, "the shape of input 'x' is missing", [&] { context.enqueue(); }));
  EXPECT(fails(TACTICA_BAD_ARGUMENT, "It has 'x', 'picks'", [&] { context.set_input_shape("z", {1}); }));
  EXPECT(fails(TACTICA_BAD_ARGUMENT, "there are no results", [&] { context.result_shape("y"); }));
  give(context, 3, 2, 0, 5);
  EXPECT(context.output_shape("y") == Shape({3, 200}) && context.output_shape("scaled") == Shape({5, 8}));
  EXPECT(context.output_shape("where") == Shape({2, -1}) && context.output_shape("filled") == Shape({5}));

  std::vector<float> sum(3), same(3), branch(48);
  context.set_output_address("sum", sum.data(), 12);
  context.set_output_address("same", same.data(), 12);
  context.set_output_address("branch", branch.data(), 191);
  EXPECT(fails(TACTICA_BAD_ARGUMENT, "takes 192 bytes, but its memory has 191", [&] { context.enqueue(); }));
  context.set_output_address("branch", branch.data(), 192);
  context.enqueue();
  EXPECT(sum == std::vector<float>(3, 17) && same == std::vector<float>(3, 1) && branch == std::vector<float>(48, 2));
  context.set_input_address("extra", sum.data(), 12);
  EXPECT(fails(TACTICA_BAD_ARGUMENT, "output 'sum' overlaps 'extra'", [&] { context.enqueue(); }));
  context.set_input_address("extra", sum.data(), 8);
  EXPECT(fails(TACTICA_BAD_ARGUMENT, "takes 12 bytes, but its memory has 8", [&] { context.enqueue(); }));

  // A result in the context's own memory comes back as an input.
  context.set_input_address("extra", sum.data(), 12);
  context.set_output_address("sum", nullptr, 0);
  for (int turn = 2; turn < 5; ++turn) {
    context.enqueue();
    EXPECT(context.download<float>("sum") == std::vector<float>(3, 1 + 16 * turn));
    EXPECT(same == std::vector<float>(3, 1 + 16 * (turn - 1)));
    context.set_input_address("extra", context.result_address("sum"), 12);
  }
}

void failures_leave_it_usable(Context context) {
  give(context, 3, 1, 3);
  EXPECT(fails(TACTICA_BAD_INDEX, "out of range", [&] { context.enqueue(); }));
  run_and_check(context, 3, 1);
  give(context, 3, 1, 0, int64_t(1) << 47);
  EXPECT(fails(TACTICA_OUT_OF_MEMORY, "out of memory", [&] { context.enqueue(); }));
  run_and_check(context, 3, -1);
  give(context, 201, 1);
  EXPECT(fails(TACTICA_BAD_SHAPE, "201 is above the max of 200", [&] { context.output_shape("y"); }));
  for (int rows = 1; rows < 80; ++rows) run_and_check(context, rows, rows);  // More shapes than it keeps bindings for.
}

tactica_status decode(tactica_decoder::Context &context, int64_t token, int64_t position) {
  context.set_input_shape("input_ids", {1, 1});
  context.set_input_shape("position_ids", {1, 1});
  context.set_input_shape("attention_mask", {1, position + 1});
  context.upload("input_ids", std::vector<int64_t>{token});
  context.upload("position_ids", std::vector<int64_t>{position});
  context.upload("attention_mask", std::vector<int64_t>(position + 1, 1));
  return tactica_decoder_enqueue(context.get(), nullptr);
}

int main(int, char **arguments) {
  const tactica_mixed::Engine engine(arguments[1]);
  EXPECT(engine.inputs().size() == 4 && engine.inputs()[2].on_host && engine.inputs()[0].shape.dims[0] == -1);
  EXPECT(std::string(engine.outputs()[1].dtype) == "int64");
  EXPECT(fails(TACTICA_BAD_WEIGHTS, "of another export", [&] { tactica_mixed::Engine other(arguments[2]); }));
  shapes_and_addresses(engine.context());
  failures_leave_it_usable(engine.context());
  std::vector<std::thread> threads;
  for (int number = 1; number < 4; ++number)
    threads.emplace_back([&, number] {
      Context context = engine.context();
      for (int turn = 0; turn < 4; ++turn) run_and_check(context, 50 * number + turn, number - turn);
    });
  for (std::thread &thread : threads) thread.join();

  tactica_decoder::Context decoder = tactica_decoder::Engine(arguments[2]).context();
  EXPECT(decode(decoder, 5, 0) == TACTICA_OK);
  const std::vector<float> first = decoder.download<float>("logits");
  EXPECT(decode(decoder, 1 << 20, 1) == TACTICA_BAD_INDEX && decode(decoder, 5, 1) == TACTICA_NEEDS_RESET);
  decoder.reset();
  EXPECT(decode(decoder, 5, 0) == TACTICA_OK && decoder.download<float>("logits") == first);
}
