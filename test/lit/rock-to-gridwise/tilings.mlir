// RUN: rockgen-opt %s --rock-to-gridwise="arch=gfx942" | rockgen-opt | FileCheck %s --check-prefixes=CHECK,CDNA3
// RUN: rockgen-opt %s --rock-to-gridwise="arch=gfx950" | FileCheck %s --check-prefixes=CHECK,CDNA4
// RUN: rockgen-opt %s --rock-to-gridwise="arch=gfx1201 num-cu=8" | FileCheck %s --check-prefixes=CHECK,RDNA
// RUN: rockgen-opt %s --rock-to-gridwise="perf-config=blockN=96,splits=3" | FileCheck %s --check-prefix=GIVEN

// CHECK-LABEL: @prefill
// CHECK: "rock.gridwise_attention"
// CDNA3: arch = "gfx942", causal, {{.*}}numChiplets = 8
// CDNA3-SAME: blockM = 256 : i32, blockN = 64 {{.*}} matrix = "32x32x8"{{.*}} splits = 1 {{.*}} waves = 8
// CDNA4: blockM = 256 : i32, blockN = 128 : i32, directToLds{{.*}} matrix = "32x32x16"
// RDNA: blockM = 256 : i32, blockN = 64 {{.*}} matrix = "16x16x16"{{.*}} waves = 16
// GIVEN: blockN = 96 {{.*}} splits = 3
func.func @prefill(%q: tensor<4x32x4096x128xf16>, %k: tensor<4x32x4096x128xf16>, %v: tensor<4x32x4096x128xf16>) -> tensor<4x32x4096x128xf16> {
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causal, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<4x32x4096x128xf16>, tensor<4x32x4096x128xf16>, tensor<4x32x4096x128xf16>) -> tensor<4x32x4096x128xf16>
  return %o : tensor<4x32x4096x128xf16>
}

// The heads that share their keys become the rows, and the keys are split over the chip.
// CHECK-LABEL: @decode
// CHECK: blockM = 16 {{.*}} keyWaves = 4 {{.*}} packedHeads = 4
// CDNA3-SAME: splits = 76
// CDNA4-SAME: splits = 32
// RDNA-SAME: splits = 2
func.func @decode(%q: tensor<1x32x1x128xf16>, %k: tensor<1x8x65536x128xf16>, %v: tensor<1x8x65536x128xf16>) -> tensor<1x32x1x128xf16> {
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x32x1x128xf16>, tensor<1x8x65536x128xf16>, tensor<1x8x65536x128xf16>) -> tensor<1x32x1x128xf16>
  return %o : tensor<1x32x1x128xf16>
}
