// Descriptors for TMA.
#include "driver.h"

// The rules are those in cuda.h.
CUresult cuTensorMapEncodeTiled(CUtensorMap* to, CUtensorMapDataType type, u32 rank, void* base, const cuuint64_t* dims,
                                const cuuint64_t* strides, const u32* box, const u32* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill fill) {
#define RULE(condition) REQUIRE(condition, INVALID_VALUE, "a tensor map needs %s", #condition)
    return call(__func__, CURRENT, [&] {
        const u8 sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
        SUPPORTED(type < sizeof sizes && !interleave && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
        REQUIRE(driver.card.major >= 9, INVALID_VALUE, "this card has no TMA");
        RULE(rank >= 1 && rank <= 5);
        RULE(as<u64>(to) % 64 == 0 && as<u64>(base) % 16 == 0);
        RULE(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
        TensorMap map = {as<u64>(base), {sizes[type]}, {},          TensorMap::MAGIC, {},
                         u8(rank),      sizes[type],   u8(swizzle), bool(fill)};
        for (u32 axis = 0; axis < rank; axis++) {
            RULE(dims[axis] >= 1 && dims[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256);
            RULE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
            SUPPORTED(steps[axis] == 1);
            map.dims[axis] = dims[axis], map.box[axis] = box[axis];
            if (axis) map.strides[axis] = strides[axis - 1];
        }
        u32 row = box[0] * map.element;
        RULE(row % 16 == 0 && (!swizzle || row <= 16u << swizzle));
        SUPPORTED(!swizzle || row == 16u << swizzle);
        static_assert(sizeof map <= sizeof *to);
        memcpy(to, &map, sizeof map), note("tensor-map", 0);
    });
}
