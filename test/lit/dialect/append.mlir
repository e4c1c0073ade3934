// RUN: rockgen-opt %s --split-input-file --verify-diagnostics

func.func @appends(%slots: tensor<3xi64>, %k: tensor<3x2x8xf16>, %scale: tensor<1x2x1xf32>)
    -> (tensor<4x2x16x8xi8> {rock.updated}) {
  %pool = "rock.append_kv"(%slots, %k, %scale) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>} : (tensor<3xi64>, tensor<3x2x8xf16>, tensor<1x2x1xf32>) -> tensor<4x2x16x8xi8>
  return %pool : tensor<4x2x16x8xi8>
}

// -----

func.func @fresh_pool(%slots: tensor<3xi64>, %k: tensor<3x2x8xf16>) -> tensor<4x2x16x8xf16> {
  // expected-error @+1 {{K's cache must be returned, as rock.updated}}
  %pool = "rock.append_kv"(%slots, %k) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>} : (tensor<3xi64>, tensor<3x2x8xf16>) -> tensor<4x2x16x8xf16>
  return %pool : tensor<4x2x16x8xf16>
}

// -----

func.func @more_slots(%slots: tensor<5xi32>, %k: tensor<3x2x8xf16>) -> (tensor<4x2x16x8xf16> {rock.updated}) {
  // expected-error @+1 {{K must have shape [5, 2, 8]}}
  %pool = "rock.append_kv"(%slots, %k) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>} : (tensor<5xi32>, tensor<3x2x8xf16>) -> tensor<4x2x16x8xf16>
  return %pool : tensor<4x2x16x8xf16>
}
