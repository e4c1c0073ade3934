// RUN: rockgen-opt %s --rock-to-gridwise="perf-config=splits=2" -split-input-file -verify-diagnostics

func.func @long_cache(%q: tensor<1x1x1x16xf16>, %k: tensor<1x1x1073741825x16xf16>, %v: tensor<1x1x1073741825x16xf16>) -> tensor<1x1x1x16xf16> {
  // expected-error @below {{an extent of 1073741825 is past the limit of 1073741824}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x1x1x16xf16>, tensor<1x1x1073741825x16xf16>, tensor<1x1x1073741825x16xf16>) -> tensor<1x1x1x16xf16>
  return %o : tensor<1x1x1x16xf16>
}

// -----

func.func @large_grid(%q: tensor<65536x4096x1x16xf16>, %k: tensor<65536x4096x1x16xf16>, %v: tensor<65536x4096x1x16xf16>) -> tensor<65536x4096x1x16xf16> {
  // expected-error @below {{split the batch over several calls}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<65536x4096x1x16xf16>, tensor<65536x4096x1x16xf16>, tensor<65536x4096x1x16xf16>) -> tensor<65536x4096x1x16xf16>
  return %o : tensor<65536x4096x1x16xf16>
}

// -----

func.func @own_splits(%q: tensor<1x1x64x16xf16>, %k: tensor<1x1x64x16xf16>, %v: tensor<1x1x64x16xf16>) -> tensor<1x1x64x16xf16> {
  // expected-error @below {{splits must be the op's splitKV, 1, got 2}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {splitKV = 1 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x1x64x16xf16>, tensor<1x1x64x16xf16>, tensor<1x1x64x16xf16>) -> tensor<1x1x64x16xf16>
  return %o : tensor<1x1x64x16xf16>
}
