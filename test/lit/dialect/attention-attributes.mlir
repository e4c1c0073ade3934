// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// The attributes of both attention ops.

func.func @misspelt(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{has no attribute 'slidingWindowLookback'; did you mean 'slidingWindowLookBack'?}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookback = 3 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @attribute_of_another_dialect(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {other.tag = 1, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @boolean_causal(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{causal must be a unit attribute}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causal = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @infinite_scale(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{scale must be finite}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {scale = 0x7F800000 : f32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @integer_probabilities(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{probabilityType must be one of f16, bf16, f32, got i8}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {probabilityType = i8, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @numbered_reasons(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{unfolded must hold strings}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {unfolded = [1], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @no_splits(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{splitKV must be positive, got 0}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {splitKV = 0 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @splits_without_lse(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{splitKV > 1 requires the LSE result}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {splitKV = 2 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x2x3x6xf16>
  return
}

// -----

func.func @short_splits(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{2 splits of splitLength 7 do not cover 16 keys}}
  %o, %lse = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {splitKV = 2 : i32, splitLength = 7 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> (tensor<2x4x2x3x6xf16>, tensor<2x4x2x3xf32>)
  return
}

// -----

func.func @gridwise_without_arch(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{requires the attribute 'arch'}}
  %o = "rock.gridwise_attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {tiling = {}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @gridwise_empty_tile(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the tiling's blockKeys must be positive, got 0}}
  %o = "rock.gridwise_attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", tiling = {blockKeys = 0 : i32}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @gridwise_window_too_long(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{'rock.gridwise_attention' op slidingWindowLookBack must satisfy 1 <= L < seq_len_k (16), got 16}}
  %o = "rock.gridwise_attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", tiling = {}, slidingWindowLookBack = 16 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @gridwise_window_without_p(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{slidingWindowLookBack requires lastValidKVIndex}}
  %o = "rock.gridwise_attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", tiling = {}, slidingWindowLookBack = 3 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @gridwise_constant_p_too_large(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %p = "tosa.const"() <{values = dense<16> : tensor<2xi32>}> : () -> tensor<2xi32>
  // expected-error @+1 {{lastValidKVIndex must satisfy 0 <= P < seq_len_k (16), got 16}}
  %o = "rock.gridwise_attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", tiling = {}, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @gridwise_without_chiplets(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{numChiplets must be positive}}
  %o = "rock.gridwise_attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", numChiplets = 0 : i32, tiling = {}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @no_softmax_has_no_lse(%q: tensor<1x1x8x16xf16>) -> tensor<1x1x8xf32> {
  // expected-error @below {{omitsSoftmax excludes the LSE result}}
  %o, %lse = "rock.attention"(%q, %q, %q) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {omitsSoftmax, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>) -> (tensor<1x1x8x16xf16>, tensor<1x1x8xf32>)
  return %lse : tensor<1x1x8xf32>
}

// -----

func.func @factor_of_the_product(%q: tensor<1x1x8x16xf16>) -> tensor<1x1x8x16xf16> {
  // expected-error @below {{the weight factor must not follow the product}}
  %o = "rock.attention"(%q, %q, %q) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    %factor = arith.negf %s : f32
    "rock.yield"(%s, %factor) : (f32, f32) -> ()
  }) {weightFactor, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>) -> tensor<1x1x8x16xf16>
  return %o : tensor<1x1x8x16xf16>
}

// -----

func.func @factor_with_no_softmax(%q: tensor<1x1x8x16xf16>) -> tensor<1x1x8x16xf16> {
  // expected-error @below {{weightFactor excludes omitsSoftmax}}
  %o = "rock.attention"(%q, %q, %q) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    %factor = arith.sitofp %j : i32 to f32
    "rock.yield"(%s, %factor) : (f32, f32) -> ()
  }) {weightFactor, omitsSoftmax, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>) -> tensor<1x1x8x16xf16>
  return %o : tensor<1x1x8x16xf16>
}
