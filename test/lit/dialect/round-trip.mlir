// RUN: rockgen-opt %s | rockgen-opt | FileCheck %s
// RUN: rockgen-opt %s -emit-bytecode | rockgen-opt | FileCheck %s
// RUN: rockgen-opt %s --canonicalize | FileCheck %s --check-prefix=UNUSED

// CHECK: "rock.attention"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6)
// CHECK: arith.addf
// CHECK: "rock.yield"
// CHECK-NEXT: causal, causalLookBack = 0 : i32
// CHECK-SAME: slidingWindowLookBack = 15 : i32

// UNUSED: func.func @every_mask
// UNUSED-NEXT: return
func.func @every_mask(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>, %offset: tensor<2x4xi32>, %first: tensor<1xi32>, %in0: tensor<1x4x1x16xf32>) {
  %o, %lse = "rock.attention"(%q, %k, %v, %p, %offset, %first, %in0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x0: f32):
    %t = arith.addf %s, %x0 : f32
    "rock.yield"(%t) : (f32) -> ()
  }) {causal, causalLookBack = 0 : i32, slidingWindowLookBack = 15 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>, tensor<2x4xi32>, tensor<1xi32>, tensor<1x4x1x16xf32>) -> (tensor<2x4x3x6xf16>, tensor<2x4x3xf32>)
  return
}
