// The sums of a matrix product, a tile at a time so that they stay in vector registers.
#include "product.h"

namespace {

// A tile's column is one of the processor's vectors. A wider one would not stay in a register.
#ifdef __AVX512F__
constexpr u64 TILE_ROWS = 16;
#else
constexpr u64 TILE_ROWS = 8;
#endif
constexpr u64 TILE_COLUMNS = 8;
using Column = Vector<float, TILE_ROWS>;
using Tile = std::array<Column, TILE_COLUMNS>;

// A matrix in the host's memory, with its transposition applied.
template <class T> struct View {
    T* values;
    u64 row_step, column_step;
    explicit View(const Matrix& matrix)
        : values(reinterpret_cast<T*>(global(matrix.address, matrix.layout.bytes()))),
          row_step(matrix.transposed ? matrix.layout.leading : 1),
          column_step(matrix.transposed ? 1 : matrix.layout.leading) {}
    T& operator()(u64 row, u64 column) const { return values[row * row_step + column * column_step]; }
};

// `left` has a column of the tile's rows for each term, and `right` the terms of each of the tile's columns in turn.
Tile sum_tile(const Column* left, const float* right, u64 terms) {
    Tile sums = {};
    for (u64 term = 0; term < terms; term++)
        for (u64 column = 0; column < TILE_COLUMNS; column++) sums[column] += left[term] * right[column * terms + term];
    return sums;
}

template <class In, class Out> void multiply_as(const Product& product, u64 terms) {
    const View<In> a(product.a);
    const View<In> b(product.b);
    const View<Out> c(product.beta == 0 ? product.d : product.c);
    const View<Out> d(product.d);
    const u64 rows = product.d.rows();
    const u64 columns = product.d.columns();

    std::vector<float> right((columns + TILE_COLUMNS) * terms);
    for (u64 column = 0; column < columns; column++)
        for (u64 term = 0; term < terms; term++) right[column * terms + term] = widen(b(term, column));

    std::vector<Column> left(terms);
    for (u64 top = 0; top < rows; top += TILE_ROWS) {
        u64 height = std::min(TILE_ROWS, rows - top);
        for (u64 term = 0; term < terms; term++)
            for (u64 row = 0; row < height; row++) left[term][row] = widen(a(top + row, term));
        for (u64 first = 0; first < columns; first += TILE_COLUMNS) {
            Tile sums = sum_tile(left.data(), right.data() + first * terms, terms);
            for (u64 column = first; column < std::min(first + TILE_COLUMNS, columns); column++)
                for (u64 row = 0; row < height; row++) {
                    float result = product.alpha * sums[column - first][row];
                    if (product.beta != 0) result += product.beta * widen(c(top + row, column));
                    d(top + row, column) = nearest<Out>(result);
                }
        }
    }
}

template <class In> void multiply_from(const Product& product, u64 terms) {
    if (product.d.layout.type == CUDA_R_32F) multiply_as<In, float>(product, terms);
    else multiply_as<In, In>(product, terms);
}

}  // namespace

void multiply(const Product& product, u64 terms) {
    if (product.a.layout.type == CUDA_R_16BF) multiply_from<bf16>(product, terms);
    else if (product.a.layout.type == CUDA_R_16F) multiply_from<f16>(product, terms);
    else multiply_as<float, float>(product, terms);
}
