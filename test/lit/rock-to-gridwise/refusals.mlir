// Each refusal, at the op.

// DEFINE: %{refused} = not rockgen-opt %s 2>&1

// RUN: %{refused} --rock-to-gridwise="arch=gfx803" | FileCheck %s --check-prefix=ARCH
// ARCH: error: {{.*}}unknown arch 'gfx803'; the known ones are gfx908, gfx90a, gfx942
// RUN: %{refused} --rock-to-gridwise="perf-config=blockM" | FileCheck %s --check-prefix=SYNTAX
// SYNTAX: error: {{.*}}perf_config must look like rock:v1:
// RUN: %{refused} --rock-to-gridwise="perf-config=attn:v3:1" | FileCheck %s --check-prefix=ROCMLIR
// ROCMLIR: error: {{.*}}a rocMLIR perf_config is attn:vN:
// RUN: %{refused} --rock-to-gridwise="perf-config=wave=4" | FileCheck %s --check-prefix=NAME
// NAME: error: {{.*}}unknown tuning choice 'wave'; did you mean waves?
// RUN: %{refused} --rock-to-gridwise="perf-config=stages=two" | FileCheck %s --check-prefix=NUMBER
// NUMBER: error: {{.*}}stages must be a positive integer
// RUN: %{refused} --rock-to-gridwise="perf-config=balanced=2" | FileCheck %s --check-prefix=FLAG
// FLAG: error: {{.*}}balanced must be 0 or 1
// RUN: %{refused} --rock-to-gridwise="perf-config=matrix=1x1x1" | FileCheck %s --check-prefix=MATRIX
// MATRIX: error: {{.*}}gfx942 has no 1x1x1 instruction for these types, only 32x32x8, 16x16x16
// RUN: %{refused} --rock-to-gridwise="perf-config=waves=3" | FileCheck %s --check-prefix=POWER
// POWER: error: {{.*}}waves must be a power of two, got 3
// RUN: %{refused} --rock-to-gridwise="perf-config=waves=32" | FileCheck %s --check-prefix=THREADS
// THREADS: error: {{.*}}32 waves exceed 1024 threads
// RUN: %{refused} --rock-to-gridwise="perf-config=waves=2,keyWaves=4" | FileCheck %s --check-prefix=KEYWAVES
// KEYWAVES: error: {{.*}}keyWaves must divide waves, got 4
// RUN: %{refused} --rock-to-gridwise="perf-config=blockDv=24" | FileCheck %s --check-prefix=MULTIPLE
// MULTIPLE: error: {{.*}}blockDv must be a multiple of 16
// RUN: %{refused} --rock-to-gridwise="perf-config=keyWaves=2,blockN=96" | FileCheck %s --check-prefix=KEYPOWER
// KEYPOWER: error: {{.*}}with keyWaves above 1, blockN must be a power of two
// RUN: %{refused} --rock-to-gridwise="perf-config=packedHeads=3" | FileCheck %s --check-prefix=PACKED
// PACKED: error: {{.*}}packedHeads must divide the 4 heads that share their keys
// RUN: %{refused} --rock-to-gridwise="perf-config=stages=9" | FileCheck %s --check-prefix=STAGES
// STAGES: error: {{.*}}stages must be at most 8, got 9
// RUN: %{refused} --rock-to-gridwise="perf-config=stages=3" | FileCheck %s --check-prefix=DEEP
// DEEP: error: {{.*}}more than two stages need directToLds
// RUN: %{refused} --rock-to-gridwise="perf-config=directToLds=1" | FileCheck %s --check-prefix=DIRECT
// DIRECT: error: {{.*}}gfx942 has no directToLds
// RUN: %{refused} --rock-to-gridwise="arch=gfx950 perf-config=directToLds=1,stages=1" | FileCheck %s --check-prefix=ONESTAGE
// ONESTAGE: error: {{.*}}directToLds needs two or more stages
// RUN: %{refused} --rock-to-gridwise="perf-config=balanced=1" | FileCheck %s --check-prefix=BALANCED
// BALANCED: error: {{.*}}balanced needs splits of the compiler's own
// RUN: %{refused} --rock-to-gridwise="perf-config=blockN=4096" | FileCheck %s --check-prefix=LDS
// LDS: error: {{.*}}bytes of LDS, and gfx942 has 65536
// RUN: %{refused} --rock-to-gridwise="perf-config=blockM=4096,waves=1" | FileCheck %s --check-prefix=REGISTERS
// REGISTERS: error: {{.*}}registers per lane, and has 512

func.func @attention(%q: tensor<1x8x256x64xf16>, %k: tensor<1x2x256x64xf16>, %v: tensor<1x2x256x64xf16>) -> tensor<1x8x256x64xf16> {
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x8x256x64xf16>, tensor<1x2x256x64xf16>, tensor<1x2x256x64xf16>) -> tensor<1x8x256x64xf16>
  return %o : tensor<1x8x256x64xf16>
}
