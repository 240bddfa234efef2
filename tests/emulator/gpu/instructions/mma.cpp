// A warp's tensor-core instructions: mma.sync, ldmatrix, stmatrix and movmatrix.
#include <cstdio>

#include "tiles.h"

namespace {

constexpr int MAX_DEPTH = 64;

Action multiply(Decoder &d) {
  int rows = 0, columns = 0, depth = 0;
  sscanf(d.numbered("m").c_str(), "m%dn%dk%d", &rows, &columns, &depth);
  if (d.types.size() != 4 || !d.has("row") || !d.has("col")) d.unsupported();
  const Type sum = d.types[0], a_type = d.types[1], b_type = d.types[2];
  const vector<Reg> results = d.targets(d.operand(0), B32), a = d.sources(d.operand(1), B32);
  const vector<Reg> b = d.sources(d.operand(2), B32), c = d.sources(d.operand(3), B32);
  const int width = 128 / bits_of(a_type), halves = rows / 8, step = sum == F16 ? 1 : 2;
  if (sum != d.types[3] || sum == F64 || columns != 8 || depth > MAX_DEPTH || (int)b.size() * width != depth ||
      a.size() != halves * b.size() || (int)c.size() != halves * step || results.size() != c.size())
    d.unsupported();
  return [=, saturates = d.has("satfinite")](Warp &w, u32 mask) {
    if (!is_whole(w, mask)) return;
    float left[16][MAX_DEPTH], right[MAX_DEPTH][8], flat[256];
    for (size_t at = 0; at < a.size(); ++at) unpack_rows(w, a[at], a_type, &left[at % halves * 8][at / halves * width], MAX_DEPTH);
    for (size_t at = 0; at < b.size(); ++at) {
      unpack(w.lanes<u32>(b[at]), 32, b_type, flat);
      for (int k = 0; k < width; ++k)
        for (int column = 0; column < 8; ++column) right[at * width + k][column] = flat[column * width + k];
    }
    for (int half = 0; half < halves; ++half) {
      Floats product[8];
      multiply_tile(left[8 * half], MAX_DEPTH, right[0], 8, depth, product);
      accumulate(w, product, &c[half * step], &results[half * step], sum, true, saturates);
    }
    w.grid->work += 8;
  };
}

void transpose(const void *from, void *to) {
  u16 turned[64];
  for (int at = 0; at < 64; ++at) turned[at] = ((const u16 *)from)[at % 8 * 8 + at / 8];
  memcpy(to, turned, sizeof turned);
}

// The lanes of a register, end to end, are an 8 by 8 matrix in row-major order.
Action move_matrices(Decoder &d) {
  const bool loads = d.name == "ldmatrix", transposes = d.has("trans");
  if (!d.has("m8n8") || d.type() != B16) d.unsupported();
  d.numbered("x");
  const Address address = d.address(loads, d.space());
  const vector<Reg> matrices = loads ? d.targets(d.operand(0), B32) : d.sources(d.operand(1), B32);
  return [=](Warp &w, u32 mask) {
    if (!is_whole(w, mask)) return;
    u8 *rows[32], matrix[128];
    w.locate(address, 16, ALL >> (32 - 8 * matrices.size()), !loads, rows);
    for (size_t at = 0; at < matrices.size(); ++at) {
      u32 *lanes = w.lanes<u32>(matrices[at]);
      if (loads) {
        for (int row = 0; row < 8; ++row) memcpy(lanes + 4 * row, rows[8 * at + row], 16);
        if (transposes) transpose(lanes, lanes);
      } else {
        transposes ? transpose(lanes, matrix) : (void)memcpy(matrix, lanes, 128);
        for (int row = 0; row < 8; ++row) memcpy(rows[8 * at + row], matrix + 16 * row, 16);
      }
    }
  };
}

}  // namespace

Action decode_mma(Decoder &d) {
  if (d.name == "mma") return multiply(d);
  if (d.name == "ldmatrix" || d.name == "stmatrix") return move_matrices(d);
  if (d.name != "movmatrix" || !d.has("m8n8") || !d.has("trans")) return {};
  return [to = d.out(0, B32), from = d.in(1, B32)](Warp &w, u32 mask) {
    if (is_whole(w, mask)) transpose(w.lanes<u32>(from), w.lanes<u32>(to));
  };
}
