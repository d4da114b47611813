// D = alpha × op(A) × op(B) + beta × C, on matrices in device memory that are stored by columns.
#pragma once
#include <library_types.h>

#include "sim.h"

struct Layout {
    cudaDataType type;
    u64 rows, columns;
    i64 leading;  // Elements from one column to the next.
    u64 element() const { return type == CUDA_R_32F ? 4 : 2; }
    u64 bytes() const { return ((columns - 1) * leading + rows) * element(); }
    bool operator==(const Layout&) const = default;
};

struct Matrix {
    u64 address;
    Layout layout;
    bool transposed = false;
    u64 rows() const { return transposed ? layout.columns : layout.rows; }
    u64 columns() const { return transposed ? layout.rows : layout.columns; }
};

struct Product {
    Matrix a, b, c, d;
    float alpha = 1, beta = 0;
};

// Each sum is of its first `terms` terms, in f32 and in order.
void multiply(const Product&, u64 terms);
