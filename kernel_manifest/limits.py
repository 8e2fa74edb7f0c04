"""Input past these limits is refused. The largest pack known has 23,000 cubins."""

MIB = 1 << 20

DOCUMENT_BYTES = 256 * MIB  # a manifest, quirk file, lock file or record
KERNELS = 500_000
STRUCT_DEPTH = 32  # the only part of a manifest that can nest
CUBIN_BYTES = 256 * MIB
PARAMETER_BYTES = 32_764  # CUDA's own limit for one kernel
