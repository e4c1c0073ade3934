// RUN: rockgen-opt %s --tosa-to-rock -split-input-file -verify-diagnostics | FileCheck %s

// A clipped P moves into a bound, and the window that looks back from it becomes an attribute.
// CHECK-LABEL: func.func @window
// CHECK-SAME: (%[[Q:.*]]: tensor<2x1x8xf32>, %[[K:.*]]: tensor<2x8x4xf32>, %[[V:.*]]: tensor<2x4x8xf32>, %[[P:.*]]: tensor<2x1x1xi32>)
// CHECK-NEXT: "rock.view"(%[[Q]])
// CHECK-NEXT: "rock.view"(%[[K]]) {{.*}} strides = [array<i64: 32>, array<i64: 0>, array<i64: 1>, array<i64: 4>]
// CHECK-NEXT: "rock.view"(%[[V]])
// CHECK-NEXT: %[[RAW:.*]] = "rock.view"(%[[P]])
// CHECK-NEXT: %[[CLIPPED:.*]] = "rock.bound"(%[[RAW]])
// CHECK: arith.minsi
// CHECK: %[[O:.*]] = "rock.attention"({{.*}}, %[[CLIPPED]])
// CHECK-NEXT: ^bb0(%[[SCORE:[^:]*]]: f32
// CHECK-NEXT: "rock.yield"(%[[SCORE]])
// CHECK-NEXT: slidingWindowLookBack = 2
// CHECK-NEXT: %[[PLACED:.*]] = "rock.place"(%[[O]])
// CHECK-NEXT: return %[[PLACED]]
func.func @window(%q: tensor<2x1x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>, %p: tensor<2x1x1xi32>) -> tensor<2x1x8xf32> {
  %zero = arith.constant dense<0.0> : tensor<1xf32>
  %shift = arith.constant dense<0> : tensor<1xi8>
  %masked_value = arith.constant dense<0xFF800000> : tensor<1x1x1xf32>
  %key = arith.constant dense<[[[0, 1, 2, 3]]]> : tensor<1x1x4xi32>
  %two = arith.constant dense<2> : tensor<1x1x1xi32>
  %three = arith.constant dense<3> : tensor<1x1x1xi32>
  %last = tosa.minimum %p, %three : (tensor<2x1x1xi32>, tensor<1x1x1xi32>) -> tensor<2x1x1xi32>
  %first = tosa.sub %last, %two : (tensor<2x1x1xi32>, tensor<1x1x1xi32>) -> tensor<2x1x1xi32>
  %after = tosa.greater %key, %last : (tensor<1x1x4xi32>, tensor<2x1x1xi32>) -> tensor<2x1x4xi1>
  %before = tosa.greater %first, %key : (tensor<2x1x1xi32>, tensor<1x1x4xi32>) -> tensor<2x1x4xi1>
  %hidden = tosa.logical_or %after, %before : (tensor<2x1x4xi1>, tensor<2x1x4xi1>) -> tensor<2x1x4xi1>
  %product = tosa.matmul %q, %k, %zero, %zero : (tensor<2x1x8xf32>, tensor<2x8x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x1x4xf32>
  %scores = tosa.select %hidden, %masked_value, %product : (tensor<2x1x4xi1>, tensor<1x1x1xf32>, tensor<2x1x4xf32>) -> tensor<2x1x4xf32>
  %weights = tosa.exp %scores : (tensor<2x1x4xf32>) -> tensor<2x1x4xf32>
  %sum = tosa.reduce_sum %weights {axis = 2 : i32} : (tensor<2x1x4xf32>) -> tensor<2x1x1xf32>
  %inverse = tosa.reciprocal %sum : (tensor<2x1x1xf32>) -> tensor<2x1x1xf32>
  %softmax = tosa.mul %weights, %inverse, %shift : (tensor<2x1x4xf32>, tensor<2x1x1xf32>, tensor<1xi8>) -> tensor<2x1x4xf32>
  %o = tosa.matmul %softmax, %v, %zero, %zero : (tensor<2x1x4xf32>, tensor<2x4x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x1x8xf32>
  return %o : tensor<2x1x8xf32>
}

// -----

// A mask that is data stays in the score region, with a remark at the second product.
// CHECK-LABEL: func.func @padding
// CHECK: "rock.attention"
// CHECK-NEXT: ^bb0(%[[SCORE:[^:]*]]: f32, {{.*}}, %[[HIDDEN:[^:]*]]: i1)
// CHECK: arith.select %[[HIDDEN]], %{{.*}}, %[[SCORE]]
// CHECK: unfolded = ["the mask is run-time data that varies along the keys"]
func.func @padding(%q: tensor<2x1x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>, %hidden: tensor<2x1x4xi1>) -> tensor<2x1x8xf32> {
  %zero = arith.constant dense<0.0> : tensor<1xf32>
  %shift = arith.constant dense<0> : tensor<1xi8>
  %masked_value = arith.constant dense<0xFF800000> : tensor<1x1x1xf32>
  %product = tosa.matmul %q, %k, %zero, %zero : (tensor<2x1x8xf32>, tensor<2x8x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x1x4xf32>
  %scores = tosa.select %hidden, %masked_value, %product : (tensor<2x1x4xi1>, tensor<1x1x1xf32>, tensor<2x1x4xf32>) -> tensor<2x1x4xf32>
  %weights = tosa.exp %scores : (tensor<2x1x4xf32>) -> tensor<2x1x4xf32>
  %sum = tosa.reduce_sum %weights {axis = 2 : i32} : (tensor<2x1x4xf32>) -> tensor<2x1x1xf32>
  %inverse = tosa.reciprocal %sum : (tensor<2x1x1xf32>) -> tensor<2x1x1xf32>
  %softmax = tosa.mul %weights, %inverse, %shift : (tensor<2x1x4xf32>, tensor<2x1x1xf32>, tensor<1xi8>) -> tensor<2x1x4xf32>
  // expected-remark @below {{the mask is run-time data that varies along the keys}}
  %o = tosa.matmul %softmax, %v, %zero, %zero : (tensor<2x1x4xf32>, tensor<2x4x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x1x8xf32>
  return %o : tensor<2x1x8xf32>
}

// -----

// A softmax over the rows is no attention, and its second product says so.
// CHECK-LABEL: func.func @over_rows
// CHECK-NOT: rock.attention
func.func @over_rows(%x: tensor<1x4x4xf32>) -> tensor<1x4x4xf32> {
  %zero = arith.constant dense<0.0> : tensor<1xf32>
  %shift = arith.constant dense<0> : tensor<1xi8>
  %scores = tosa.matmul %x, %x, %zero, %zero : (tensor<1x4x4xf32>, tensor<1x4x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x4x4xf32>
  %weights = tosa.exp %scores : (tensor<1x4x4xf32>) -> tensor<1x4x4xf32>
  %sum = tosa.reduce_sum %weights {axis = 1 : i32} : (tensor<1x4x4xf32>) -> tensor<1x1x4xf32>
  %inverse = tosa.reciprocal %sum : (tensor<1x1x4xf32>) -> tensor<1x1x4xf32>
  %softmax = tosa.mul %weights, %inverse, %shift : (tensor<1x4x4xf32>, tensor<1x1x4xf32>, tensor<1xi8>) -> tensor<1x4x4xf32>
  // expected-remark @below {{this softmax is in no attention kernel: the weights are not exp(s) / sum(exp(s)) over the axis}}
  %o = tosa.matmul %softmax, %x, %zero, %zero : (tensor<1x4x4xf32>, tensor<1x4x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x4x4xf32>
  return %o : tensor<1x4x4xf32>
}
