// RUN: rockgen-opt %s --fuse-tosa | FileCheck %s --check-prefix=ROCK
// RUN: rockgen-opt %s --fuse-tosa --rock-to-gridwise=arch=sm_90a | FileCheck %s --check-prefix=PLANNED
// RUN: rockgen %s -arch gfx942 -perf_config rock:gemm:splits=4 --emit=gridwise | rockgen-opt --gridwise-to-launches \
// RUN:   | FileCheck %s --check-prefix=STEPS

// The transpose is a view, and the bias and the cast are the epilogue.
// ROCK-NOT:  tosa.
// ROCK:      "rock.gemm"(%arg0, %arg1, %arg2)
// ROCK:      arith.addf
// ROCK:      -> tensor<1x4x256xf16>
// ROCK-NOT:  tosa.

// PLANNED:      arch = "sm_90a"
// PLANNED-SAME: tilings = [{blockK = {{.*}}warpgroups

// The splits leave their sums in a workspace.
// STEPS:      kind = "gemm", {{.*}}name = "linear"
// STEPS-SAME: -> tensor<4096xf32>
// STEPS:      kind = "map", {{.*}}name = "linear_sum"
func.func @linear(%x: tensor<1x4x1024xf16>, %w: tensor<1x256x1024xf16>, %bias: tensor<1x1x256xf32>) -> tensor<1x4x256xf16> {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf16>} : () -> tensor<1xf16>
  %turned = tosa.transpose %w {perms = array<i32: 0, 2, 1>} : (tensor<1x256x1024xf16>) -> tensor<1x1024x256xf16>
  %sums = tosa.matmul %x, %turned, %zero, %zero
    : (tensor<1x4x1024xf16>, tensor<1x1024x256xf16>, tensor<1xf16>, tensor<1xf16>) -> tensor<1x4x256xf32>
  %biased = tosa.add %sums, %bias : (tensor<1x4x256xf32>, tensor<1x1x256xf32>) -> tensor<1x4x256xf32>
  %y = tosa.cast %biased : (tensor<1x4x256xf32>) -> tensor<1x4x256xf16>
  return %y : tensor<1x4x256xf16>
}
