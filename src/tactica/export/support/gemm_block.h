// Multiplies one block, in elements of type T. gemm.c includes it once for each type.
#define LANES ((int)(VECTOR_BYTES / sizeof(T)))
#define TILE_COLUMNS (2 * LANES)

typedef T NAMED(vector) __attribute__((vector_size(VECTOR_BYTES), may_alias));

// Lays `count` lines of `k_extent` elements out as panels of `width` lines, in the order in which a tile reads them.
static inline __attribute__((always_inline)) void NAMED(pack)(T *restrict to, const T *restrict from, int64_t count, int64_t between,
                                                              int64_t k_extent, int64_t along, int width) {
  for (int64_t first = 0; first < count; first += width) {
    const T *panel = from + first * between;
    const int64_t lines = least(count - first, width);
    if (lines == width && between == 1)
      for (int64_t k = 0; k < k_extent; ++k, to += width) memcpy(to, panel + k * along, width * sizeof(T));
    else if (lines == width)
      for (int64_t k = 0; k < k_extent; ++k, to += width)
#pragma GCC unroll 16
        for (int i = 0; i < width; ++i) to[i] = panel[i * between + k * along];
    else
      for (int64_t k = 0; k < k_extent; ++k, to += width)
        for (int i = 0; i < width; ++i) to[i] = i < lines ? panel[i * between + k * along] : 0;
  }
}

static void NAMED(tile)(const T *a, const NAMED(vector) *b, int64_t k_extent, NAMED(vector) *tile) {
  NAMED(vector) acc[2 * TILE_ROWS] = {0};
  for (int64_t k = 0; k < k_extent; ++k, a += TILE_ROWS, b += 2)
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; ++i) acc[2 * i] += a[i] * b[0], acc[2 * i + 1] += a[i] * b[1];
#pragma GCC unroll 12
  for (int i = 0; i < 2 * TILE_ROWS; ++i) tile[i] = acc[i];
}

static void NAMED(multiply)(matrix a, matrix b, matrix c, int64_t m, int64_t n, int64_t k, void *scratch) {
  T *const packed_b = scratch, *const packed_a = packed_b + BLOCK_N * BLOCK_K;
  T tile[TILE_ROWS][TILE_COLUMNS] __attribute__((aligned(VECTOR_BYTES)));
  for (int64_t start = 0; start < k || !start; start += BLOCK_K) {  // A K of 0 still writes its zeros.
    const int64_t k_extent = least(k - start, BLOCK_K);
    NAMED(pack)(packed_a, (const T *)a.address + start * a.column, m, a.row, k_extent, a.column, TILE_ROWS);
    NAMED(pack)(packed_b, (const T *)b.address + start * b.row, n, b.column, k_extent, b.row, TILE_COLUMNS);
    for (int64_t column = 0; column < n; column += TILE_COLUMNS)
      for (int64_t row = 0; row < m; row += TILE_ROWS) {
        NAMED(tile)(packed_a + row * k_extent, (const NAMED(vector) *)(packed_b + column * k_extent), k_extent, (NAMED(vector) *)tile);
        const int64_t rows = least(m - row, TILE_ROWS), columns = least(n - column, TILE_COLUMNS);
        for (int i = 0; i < rows; ++i) {
          T *const line = (T *)c.address + (row + i) * c.row + column * c.column;
          if (c.column == 1 && columns == TILE_COLUMNS && !start) memcpy(line, tile[i], sizeof tile[i]);
          else if (c.column == 1 && columns == TILE_COLUMNS) for (int j = 0; j < TILE_COLUMNS; ++j) line[j] += tile[i][j];
          else for (int j = 0; j < columns; ++j) line[j * c.column] = start ? line[j * c.column] + tile[i][j] : tile[i][j];
        }
      }
  }
}
