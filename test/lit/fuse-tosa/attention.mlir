// RUN: rockgen-opt %s --fuse-tosa --rock-to-gridwise="arch=gfx942" | FileCheck %s --check-prefixes=CHECK,AMD
// RUN: rockgen-opt %s --fuse-tosa --rock-to-gridwise="arch=sm_90a" > %t.gridwise
// RUN: FileCheck %s --check-prefixes=CHECK,HOPPER < %t.gridwise
// RUN: rockgen-opt %t.gridwise --gridwise-to-launches | FileCheck %s --check-prefix=STEPS
// RUN: sed 's/fused = \["queries"/fused = ["lse"/' %t.gridwise | not rockgen-opt --gridwise-to-launches 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ABSENT
// RUN: sed 's/fused = \["queries"/fused = ["gate"/' %t.gridwise | not rockgen-opt 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// ABSENT: cannot fuse lse: that takes a rock.map over its own shape, with no other user
// UNKNOWN: fused may name only queries, keys, values, output, lse

// CHECK-LABEL: @around
// CHECK:       %[[Q:[0-9]+]] = "rock.map"
// CHECK:       %[[K:[0-9]+]] = "rock.map"
// CHECK:       %[[O:[0-9]+]] = "rock.gridwise_attention"(%[[Q]], %[[K]], %arg2)
// AMD:         fused = ["queries", "keys", "output"]
// HOPPER:      fused = ["queries", "output"]
// CHECK:       "rock.map"(%[[O]], %arg0)
// STEPS-LABEL: @around
// STEPS:       %[[K:[0-9]+]] = "rock.step"(%arg1) {{.*}} name = "around_fused"
// STEPS-NEXT:  %[[O:[0-9]+]] = "rock.step"(%arg0, %arg2, %[[K]]) {{.*}} kind = "attention"
// STEPS-NEXT:  return %[[O]]
func.func @around(%x: tensor<1x1x64x64xf16>, %y: tensor<1x1x64x64xf16>, %v: tensor<1x1x64x64xf16>) -> tensor<1x1x64x64xf16> {
  %q = tosa.tanh %x : (tensor<1x1x64x64xf16>) -> tensor<1x1x64x64xf16>
  %k = tosa.abs %y : (tensor<1x1x64x64xf16>) -> tensor<1x1x64x64xf16>
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x1x64x64xf16>, tensor<1x1x64x64xf16>, tensor<1x1x64x64xf16>) -> tensor<1x1x64x64xf16>
  %sum = tosa.add %o, %x : (tensor<1x1x64x64xf16>, tensor<1x1x64x64xf16>) -> tensor<1x1x64x64xf16>
  return %sum : tensor<1x1x64x64xf16>
}

// CHECK-LABEL: @two_products
// CHECK:       "rock.gridwise_attention"
// CHECK:         math.tanh
// CHECK:       omitsSoftmax
// CHECK-NOT:   tosa.matmul
func.func @two_products(%a: tensor<1x64x64xf16>, %b: tensor<1x64x64xf16>, %c: tensor<1x64x64xf16>) -> tensor<1x64x64xf16> {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf16>} : () -> tensor<1xf16>
  %first = tosa.matmul %a, %b, %zero, %zero : (tensor<1x64x64xf16>, tensor<1x64x64xf16>, tensor<1xf16>, tensor<1xf16>) -> tensor<1x64x64xf16>
  %between = tosa.tanh %first : (tensor<1x64x64xf16>) -> tensor<1x64x64xf16>
  %second = tosa.matmul %between, %c, %zero, %zero : (tensor<1x64x64xf16>, tensor<1x64x64xf16>, tensor<1xf16>, tensor<1xf16>) -> tensor<1x64x64xf16>
  return %second : tensor<1x64x64xf16>
}
