// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

func.func @with_a_bias(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>, %c: tensor<1x1x4xf16>) {
  %o = "rock.gemm"(%a, %b, %c) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32, %bias: f16):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>, tensor<1x1x4xf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @inner_dims_differ(%a: tensor<1x8x16xf16>, %b: tensor<1x4x32xf16>) {
  // expected-error @+1 {{the right operand must have shape [1, columns, 16]}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x32xf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @types_differ(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xbf16>) {
  // expected-error @+1 {{the operands must have the same type}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xbf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @turned_result(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>) {
  // expected-error @+1 {{the result must have shape [1, 8, 4]}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>) -> tensor<1x4x8xf16>
  return
}

// -----

func.func @input_of_another_shape(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>, %c: tensor<1x1x8xf16>) {
  // expected-error @+1 {{input 0 of shape [1, 1, 8] does not broadcast to [1, 8, 4]}}
  %o = "rock.gemm"(%a, %b, %c) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32, %bias: f16):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>, tensor<1x1x8xf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @integers_sum_in_i32(%a: tensor<1x8x16xi8>, %b: tensor<1x4x16xi8>) {
  // expected-error @+1 {{the epilogue region must take (i32, i32, i32, i32)}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xi8>, tensor<1x4x16xi8>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @integer_result(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>) {
  // expected-error @+1 {{the epilogue region must yield one i8}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>) -> tensor<1x8x4xi8>
  return
}

// -----

func.func @target_without_tilings(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>) {
  // expected-error @+1 {{requires the attribute 'tilings'}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>) -> tensor<1x8x4xf16>
  return
}

// -----

func.func @limit_without_its_tiling(%a: tensor<1x8x16xf16>, %b: tensor<1x4x16xf16>) {
  // expected-error @+1 {{needs one tiling for each of rowLimits, and one more}}
  %o = "rock.gemm"(%a, %b) ({
  ^bb0(%sum: f32, %batch: i32, %row: i32, %column: i32):
    "rock.yield"(%sum) : (f32) -> ()
  }) {arch = "gfx942", tilings = [{}], rowLimits = [4], operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<1x8x16xf16>, tensor<1x4x16xf16>) -> tensor<1x8x4xf16>
  return
}
