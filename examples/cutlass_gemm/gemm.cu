// D = alpha * A * B^T, with all three row-major. CUTLASS's builders make the whole kernel.
#include <cutlass/cutlass.h>
#include <cutlass/device_kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

template <class T>
using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, void, RowMajor, 8, T, RowMajor, 8, cutlass::epilogue::TmaWarpSpecialized>::CollectiveOp;

template <class T>
using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, T, RowMajor, 8, T, ColumnMajor, 8, float, Tile, Cluster,
    cutlass::gemm::collective::StageCount<4>, cutlass::gemm::KernelTmaWarpSpecialized>::CollectiveOp;

template <class T>
using Gemm =
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop<T>, Epilogue<T>>;
