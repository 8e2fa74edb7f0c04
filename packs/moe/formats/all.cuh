// Every weight format. A kernel's `weights` attribute names a template in `formats`.
#pragma once

#include "formats/dense.cuh"
#include "formats/dense_transposed.cuh"
#include "formats/fp8.cuh"
#include "formats/fp8_groups.cuh"
#include "formats/int4.cuh"
#include "formats/int4_zp.cuh"
#include "formats/int8.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"
