// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// rock.bound, rock.merge_splits and rock.launch.

func.func @wide_bound(%a0: tensor<2x1xi32>) {
  // expected-error @+1 {{the result must be i32, got i64}}
  %r0 = "rock.bound"(%a0) ({
  ^bb0(%b: i32, %h: i32, %x: i32):
    "rock.yield"(%b) : (i32) -> ()
  }) {operandSegmentSizes = array<i32: 1>}
    : (tensor<2x1xi32>) -> (tensor<2x1xi64>)
  return
}

// -----

func.func @bound_of_another_batch(%a0: tensor<3x1xi32>) {
  // expected-error @+1 {{input 0 of shape [3, 1] does not broadcast to [2, 1]}}
  %r0 = "rock.bound"(%a0) ({
  ^bb0(%b: i32, %h: i32, %x: i32):
    "rock.yield"(%b) : (i32) -> ()
  }) {operandSegmentSizes = array<i32: 1>}
    : (tensor<3x1xi32>) -> (tensor<2x1xi32>)
  return
}

// -----

func.func @bound_yields_its_wide_input(%a0: tensor<2x1xi64>) {
  // expected-error @+1 {{the bound region must yield one i32}}
  %r0 = "rock.bound"(%a0) ({
  ^bb0(%b: i32, %h: i32, %x: i64):
    "rock.yield"(%x) : (i64) -> ()
  }) {operandSegmentSizes = array<i32: 1>}
    : (tensor<2x1xi64>) -> (tensor<2x1xi32>)
  return
}

// -----

func.func @merge_of_other_splits(%a0: tensor<1x2x4x3x8xf32>, %a1: tensor<1x2x5x3xf32>) {
  // expected-error @+1 {{the partial LSE must have shape [1, 2, 4, 3]}}
  %r0 = "rock.merge_splits"(%a0, %a1) {arch = "gfx942", resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x2x4x3x8xf32>, tensor<1x2x5x3xf32>) -> (tensor<1x2x3x8xf16>)
  return
}

// -----

func.func @merge_to_integers(%a0: tensor<1x2x4x3x8xf32>, %a1: tensor<1x2x4x3xf32>) {
  // expected-error @+1 {{O must be one of f16, bf16, f32}}
  %r0 = "rock.merge_splits"(%a0, %a1) {arch = "gfx942", resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x2x4x3x8xf32>, tensor<1x2x4x3xf32>) -> (tensor<1x2x3x8xi8>)
  return
}

// -----

func.func @flat_grid(%a0: tensor<4xf16>) {
  // expected-error @+1 {{grid must hold three positive extents}}
  %r0 = "rock.launch"(%a0) {kernel = @kernels::@attention, grid = array<i64: 1>, block = array<i64: 64, 1, 1>}
    : (tensor<4xf16>) -> (tensor<4xf16>)
  return
}

// -----

func.func @empty_block(%a0: tensor<4xf16>) {
  // expected-error @+1 {{block must hold three positive extents}}
  %r0 = "rock.launch"(%a0) {kernel = @kernels::@attention, grid = array<i64: 1, 1, 1>, block = array<i64: 0, 1, 1>}
    : (tensor<4xf16>) -> (tensor<4xf16>)
  return
}

// -----

func.func @scalar_parameter(%a0: f32) {
  // expected-error @+1 {{parameter 0 must be a ranked tensor}}
  %r0 = "rock.launch"(%a0) {kernel = @kernels::@attention, grid = array<i64: 1, 1, 1>, block = array<i64: 64, 1, 1>}
    : (f32) -> (tensor<4xf16>)
  return
}

// -----

func.func @updates_another_type(%a0: tensor<4xf16>) {
  // expected-error @+1 {{the last inputs must have the types of the last of those}}
  %r:2 = "rock.launch"(%a0) {kernel = @kernels::@attention, grid = array<i64: 1, 1, 1>, block = array<i64: 64, 1, 1>,
                             updates = 1 : i32, resultSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<4xf16>) -> (tensor<4xf16>, tensor<4xf32>)
  return
}
