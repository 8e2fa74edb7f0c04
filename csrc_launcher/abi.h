/* The parts of DLPack 1.x and of the CUDA driver API that the launcher uses. They are declared here
 * so that it builds with no toolkit, and links to neither torch nor libcuda. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape;
  int64_t *strides; /* in elements */
  uint64_t byte_offset;
} DLTensor;

/* What a tensor type's __dlpack_c_exchange_api__ capsule points to. */
typedef struct ExchangeTable {
  uint32_t major, minor;
  const struct ExchangeTable *older;
  void *unused[3];
  int (*describe)(void *object, DLTensor *out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} ExchangeTable;

enum { CU_STREAM_LEGACY = 1, CU_STREAM_PER_THREAD = 2 };
enum { CU_ATTRIBUTE_COOPERATIVE = 2, CU_ATTRIBUTE_CLUSTER = 4, CU_ATTRIBUTE_PROGRAMMATIC_LAUNCH = 6 };
enum { CU_MAP_U8 = 0, CU_MAP_U16 = 1, CU_MAP_U32 = 2, CU_MAP_U64 = 4, CU_MAP_I32 = 3,
       CU_MAP_I64 = 5, CU_MAP_F16 = 6, CU_MAP_F32 = 7, CU_MAP_F64 = 8, CU_MAP_BF16 = 9 };
enum { CU_MAP_MAX_RANK = 5, CU_MAP_MAX_BOX = 256, CU_MAP_L2_256B = 3, CU_MAP_BYTES = 128 };

typedef struct {
  int32_t id, padding;
  uint32_t value[16];
} LaunchAttribute;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  uint32_t attribute_count;
} LaunchConfig;

typedef struct {
  int (*launch)(const LaunchConfig *, void *kernel, void **parameters, void **extra);
  int (*get_context)(void **);
  int (*get_device)(int *);
  int (*get_stream_context)(void *stream, void **);
  int (*push_context)(void *);
  int (*pop_context)(void **);
  int (*encode_map)(void *map, int type, uint32_t rank, void *base, const uint64_t *extents,
                    const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                    int interleave, int swizzle, int l2_promotion, int fill);
} Driver;
