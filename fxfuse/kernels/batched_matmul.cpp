// Many small fp32 products of strided matrices: c = alpha * a @ b, or c += that.
// Torch gives a batch to BLAS alone, which on some CPUs leaves two thirds of their rate unused.

#include <algorithm>
#include <cstdint>
#include <utility>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 32;
#endif
constexpr int VECTORS = REGISTERS / 8, WIDTH = VECTORS * LANES;  // of a panel of b
constexpr int SUMS = REGISTERS * 3 / 4;  // the registers that hold a tile of c
constexpr int64_t DEPTH = 96;  // a longer sum would round worse, and its panel would leave the cache
constexpr int64_t TASK_ROWS = 288, TASK_COLUMNS = 384;  // so much of c stays in cache
constexpr int BATCH_DIMS = 3;

using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Strides {
  int64_t batch[BATCH_DIMS], row, column;
};

struct Problem {
  int64_t batch[BATCH_DIMS], rows, columns;
  Strides a, b, c;
  int64_t depth, accumulates, threads;
};

// Some rows of a, times one panel of b.
struct Tile {
  const float *a, *b;
  float* c;
  int64_t a_row, a_column, b_row, c_row, depth, width;
  float alpha;
  bool accumulates;
};

template <int ROWS, int COUNT>
void multiply(const Tile& tile, int64_t first) {
  Vector sums[ROWS][COUNT] = {};
  const float *a = tile.a + first * tile.a_row, *b = tile.b;
  const int64_t a_row = tile.a_row, a_column = tile.a_column, b_row = tile.b_row;
  for (int64_t k = tile.depth; k > 0; --k, a += a_column, b += b_row) {
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < COUNT; ++j) sums[i][j] += a[i * a_row] * ((const Vector*)b)[j];
    }
  }
  const float alpha = tile.alpha;
  const bool accumulates = tile.accumulates;
  const int64_t c_row = tile.c_row, width = tile.width;
  float* c = tile.c + first * c_row;
  Vector edge[ROWS];
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < COUNT; ++j) {
      Vector* target = (Vector*)(c + i * c_row) + j;
      if (j == COUNT - 1 && width % LANES) edge[i] = alpha * sums[i][j];
      else *target = accumulates ? *target + alpha * sums[i][j] : alpha * sums[i][j];
    }
  }
  for (int i = 0; i < ROWS && width % LANES; ++i) {
    float* target = c + i * c_row + (COUNT - 1) * LANES;
    for (int j = 0; j < width % LANES; ++j) target[j] = accumulates ? target[j] + edge[i][j] : edge[i][j];
  }
}

template <int COUNT>
void multiply_rows(const Tile& tile, int64_t rows) {
  if constexpr (COUNT > 1) {
    if (tile.width <= (COUNT - 1) * LANES) return multiply_rows<COUNT - 1>(tile, rows);
  }
  constexpr int MOST = std::min(SUMS / COUNT, 8);
  int64_t done = 0;
  for (; rows - done >= MOST && rows - done != MOST + 2; done += MOST) multiply<MOST, COUNT>(tile, done);
  for (; rows - done >= 4; done += 4) multiply<4, COUNT>(tile, done);
  for (; done < rows; ++done) multiply<1, COUNT>(tile, done);
}

template <int START, size_t... LANE>
Vector interleaved(Vector x, Vector y, std::index_sequence<LANE...>) {
  return __builtin_shufflevector(x, y, (START + LANE / 2 + LANE % 2 * LANES)...);
}

// A square of LANES. Interleaving its two halves log2(LANES) times transposes it.
void transpose(const float* source, int64_t stride, float* target) {
  constexpr auto lanes = std::make_index_sequence<LANES>();
  Vector rows[LANES], next[LANES];
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) rows[i] = *(const Vector*)(source + i * stride);
#pragma GCC unroll 4
  for (int span = 1; span < LANES; span *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      next[2 * i] = interleaved<0>(rows[i], rows[i + LANES / 2], lanes);
      next[2 * i + 1] = interleaved<LANES / 2>(rows[i], rows[i + LANES / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) *(Vector*)(target + i * WIDTH) = rows[i];
}

// Into rows of WIDTH, with zeros up to the end of the last vector.
void pack(const float* b, const Strides& strides, int64_t depth, int64_t width, float* panel) {
  const int64_t whole = width / LANES * LANES, padded = (width + LANES - 1) / LANES * LANES;
  int64_t done = 0;  // the rows whose whole vectors are in place
  if (strides.column == 1) {
    for (; done < depth; ++done) {
      for (int64_t j = 0; j < whole; j += LANES)
        *(Vector*)(panel + done * WIDTH + j) = *(const Vector*)(b + done * strides.row + j);
    }
  } else if (strides.row == 1) {
    done = depth / LANES * LANES;
    for (int64_t j = 0; j < whole; j += LANES) {
      for (int64_t k = 0; k < done; k += LANES)
        transpose(b + j * strides.column + k, strides.column, panel + k * WIDTH + j);
    }
  }
  for (int64_t k = whole == padded ? done : 0; k < depth; ++k) {
    if (whole < padded) *(Vector*)(panel + k * WIDTH + whole) = Vector{};
    for (int64_t j = k < done ? whole : 0; j < width; ++j)
      panel[k * WIDTH + j] = b[k * strides.row + j * strides.column];
  }
}

int64_t pieces_of(int64_t size, int64_t most) { return (size + most - 1) / most; }

// The shortest multiple of `unit` that cuts the size into no more pieces than `most` does.
int64_t even_step(int64_t size, int64_t most, int64_t unit) {
  return pieces_of(pieces_of(size, pieces_of(size, most)), unit) * unit;
}

void run_task(const Problem& p, const float* a, const float* b, float* c, int64_t rows, int64_t columns,
              float alpha) {
  alignas(64) float panel[DEPTH * WIDTH];
  const int64_t step = even_step(p.depth, DEPTH, LANES);
  for (int64_t k = 0; k < p.depth; k += step) {
    for (int64_t j = 0; j < columns; j += WIDTH) {
      const int64_t depth = std::min(step, p.depth - k), width = std::min<int64_t>(WIDTH, columns - j);
      Tile tile{a + k * p.a.column, b + k * p.b.row + j * p.b.column, c + j, p.a.row, p.a.column, p.b.row,
                p.c.row, depth, width, alpha, p.accumulates || k > 0};
      if (p.b.column != 1 || width % LANES || (p.b.row > WIDTH && rows > 8)) {
        pack(tile.b, p.b, depth, width, panel);
        tile.b = panel, tile.b_row = WIDTH;
      }
      multiply_rows<VECTORS>(tile, rows);
    }
  }
}

}  // namespace

// No size is zero, the rows of c are contiguous, and its matrices do not overlap.
extern "C" __attribute__((visibility("default"))) void batched_matmul(
    const float* a, const float* b, float* c, const Problem* problem, float alpha) {
  const Problem& p = *problem;
  const int64_t matrices = p.batch[0] * p.batch[1] * p.batch[2];
  const int64_t width = even_step(p.columns, TASK_COLUMNS, WIDTH), across = pieces_of(p.columns, width);
  const int64_t cuts = matrices * across < 8 * p.threads && matrices * across % p.threads ? p.threads : 1;
  const int64_t height = pieces_of(p.rows, cuts * pieces_of(p.rows, cuts * TASK_ROWS));
  const int64_t down = pieces_of(p.rows, height);
#pragma omp parallel for schedule(static) num_threads(p.threads)
  for (int64_t task = 0; task < matrices * down * across; ++task) {
    const int64_t i = task / across % down * height, j = task % across * width;
    int64_t at_a = i * p.a.row, at_b = j * p.b.column, at_c = i * p.c.row + j, rest = task / across / down;
    for (int dim = BATCH_DIMS - 1; dim >= 0; rest /= p.batch[dim--]) {
      const int64_t index = rest % p.batch[dim];
      at_a += index * p.a.batch[dim], at_b += index * p.b.batch[dim], at_c += index * p.c.batch[dim];
    }
    const int64_t rows = std::min(height, p.rows - i), columns = std::min(width, p.columns - j);
    run_task(p, a + at_a, b + at_b, c + at_c, rows, columns, alpha);
  }
}
