// Many small fp32 products of strided matrices: c = alpha * a @ b, or c += that.
// Torch gives a batch to BLAS alone, which on some CPUs leaves two thirds of their rate unused.
// One of a and c may be a band, of which nothing outside its diagonals is read or written.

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
constexpr int GROUP = SUMS / VECTORS;  // the rows of a band that share a span of columns
enum Banded : int64_t { NEITHER, A, C };

using Vector = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Strides {
  int64_t batch[BATCH_DIMS], row, column;
};

struct Problem {
  int64_t batch[BATCH_DIMS], rows, columns;
  Strides a, b, c;
  int64_t depth, accumulates, threads;
  Banded banded;
  int64_t low, high;  // the band has the elements whose column - row lies from low to high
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

// The columns of a tile that row 0 of a band has. Each later row's lie one further on.
struct Reach {
  int64_t start, stop, size;
  int64_t start_of(int64_t row) const { return std::clamp<int64_t>(start + row, 0, size); }
  int64_t stop_of(int64_t row) const { return std::clamp<int64_t>(stop + row, 0, size); }
};

Tile from_row(Tile tile, int64_t row) {
  tile.a += row * tile.a_row, tile.c += row * tile.c_row;
  return tile;
}

// Where the rows differ in reach, their products go through a buffer.
void multiply_into_band(const Tile& tile, Reach reach, int64_t rows) {
  if (reach.start_of(rows - 1) == 0 && reach.stop_of(0) == tile.width) return multiply_rows<VECTORS>(tile, rows);
  alignas(64) float products[2 * GROUP * WIDTH];
  const int64_t first = reach.start_of(0) / LANES * LANES;
  Tile part = tile;
  part.b += first, part.c = products, part.c_row = WIDTH, part.accumulates = false;
  part.width = pieces_of(reach.stop_of(rows - 1) - first, LANES) * LANES;
  multiply_rows<VECTORS>(part, rows);
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t start = reach.start_of(i), count = reach.stop_of(i) - start;
    const float* __restrict source = products + i * WIDTH + start - first;
    float* __restrict target = tile.c + i * tile.c_row + start;
    if (!tile.accumulates) std::copy_n(source, count, target);
    else for (int64_t j = 0; j < count; ++j) target[j] += source[j];
  }
}

// Adds to c. The columns that only some of the rows have are copied, with zeros for the others.
void multiply_band(const Tile& tile, Reach reach, int64_t rows) {
  const int64_t shared = reach.start_of(rows - 1);
  const int64_t cuts[] = {reach.start_of(0), shared, std::max(reach.stop_of(0), shared), reach.stop_of(rows - 1)};
  for (int piece = 0; piece < 3; ++piece) {
    Tile part = tile;
    const int64_t first = cuts[piece];
    part.a += first * tile.a_column, part.b += first * tile.b_row, part.depth = cuts[piece + 1] - first;
    if (part.depth <= 0) continue;
    float corner[GROUP * GROUP] = {};
    if (piece != 1) {
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t stop = std::min(reach.stop_of(i), first + part.depth);
        for (int64_t k = std::max(reach.start_of(i), first); k < stop; ++k)
          corner[i * GROUP + k - first] = tile.a[i * tile.a_row + k * tile.a_column];
      }
      part.a = corner, part.a_row = GROUP, part.a_column = 1;
    }
    multiply_rows<VECTORS>(part, rows);
  }
}

// A block of c. Its corner is at `row` and `column` of the matrix, and a, b and c point there.
struct Task {
  const float *a, *b;
  float* c;
  int64_t row, column, rows, columns;
};

void run(const Problem& p, const Task& task, float alpha) {
  alignas(64) float panel[DEPTH * WIDTH];
  const Reach depths{p.low + task.row, p.high + 1 + task.row, p.depth};
  const int64_t start = p.banded == A ? depths.start_of(0) : 0;
  const int64_t stop = p.banded == A ? depths.stop_of(task.rows - 1) : p.depth;
  for (int64_t i = 0; i < task.rows && p.banded == A && !p.accumulates; ++i)
    std::fill_n(task.c + i * p.c.row, task.columns, 0.0f);
  const int64_t step = even_step(std::max<int64_t>(stop - start, 1), DEPTH, LANES);
  for (int64_t k = start; k < stop; k += step) {
    for (int64_t j = 0; j < task.columns; j += WIDTH) {
      const int64_t depth = std::min(step, stop - k), width = std::min<int64_t>(WIDTH, task.columns - j);
      Tile tile{task.a + k * p.a.column, task.b + k * p.b.row + j * p.b.column, task.c + j, p.a.row, p.a.column,
                p.b.row, p.c.row, depth, width, alpha, p.accumulates || k > 0 || p.banded == A};
      if (p.b.column != 1 || width % LANES || (p.b.row > WIDTH && task.rows > 8)) {
        pack(tile.b, p.b, depth, width, panel);
        tile.b = panel, tile.b_row = WIDTH;
      }
      if (p.banded == NEITHER) {
        multiply_rows<VECTORS>(tile, task.rows);
        continue;
      }
      const int64_t shift = task.row - (p.banded == A ? k : task.column + j), size = p.banded == A ? depth : width;
      const int64_t last = std::min(task.rows, size - p.low - shift), height = p.banded == A ? GROUP : 2 * GROUP;
      for (int64_t i = std::max<int64_t>(-p.high - shift, 0); i < last; i += height) {
        const Reach reach{p.low + shift + i, p.high + 1 + shift + i, size};
        (p.banded == A ? multiply_band : multiply_into_band)(from_row(tile, i), reach, std::min(height, last - i));
      }
    }
  }
}

}  // namespace

// No size is zero, the rows of c are contiguous, and its matrices do not overlap.
extern "C" __attribute__((visibility("default"))) void batched_matmul(
    const float* a, const float* b, float* c, const Problem* problem, float alpha) {
  const Problem& p = *problem;
  const int64_t matrices = p.batch[0] * p.batch[1] * p.batch[2];
  // A banded c is cut by columns alone, so that each panel of b is packed once.
  const int64_t width = even_step(p.columns, p.banded == C ? WIDTH : TASK_COLUMNS, WIDTH);
  const int64_t across = pieces_of(p.columns, width);
  const int64_t cuts = matrices * across < 8 * p.threads && matrices * across % p.threads ? p.threads : 1;
  const int64_t height = p.banded == C ? p.rows : pieces_of(p.rows, cuts * pieces_of(p.rows, cuts * TASK_ROWS));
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
    run(p, {a + at_a, b + at_b, c + at_c, i, j, rows, columns}, alpha);
  }
}
