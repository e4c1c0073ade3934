// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// The bounds of P, L and the other masks.

func.func @widest_window_and_extreme_constants(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %p = "tosa.const"() <{values = dense<[0, 15]> : tensor<2xi32>}> : () -> tensor<2xi32>
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 15 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @window_of_zero(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{slidingWindowLookBack must satisfy 1 <= L < seq_len_k (16), got 0}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 0 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @negative_window(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{slidingWindowLookBack must satisfy 1 <= L < seq_len_k (16), got -1}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = -1 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @window_as_long_as_the_cache(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{slidingWindowLookBack must satisfy 1 <= L < seq_len_k (16), got 16}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 16 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @window_without_p(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{slidingWindowLookBack requires lastValidKVIndex}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 3 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @constant_p_too_large(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %p = "tosa.const"() <{values = dense<[3, 16]> : tensor<2xi32>}> : () -> tensor<2xi32>
  // expected-error @+1 {{lastValidKVIndex must satisfy 0 <= P < seq_len_k (16), got 16}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @constant_p_negative(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %p = arith.constant dense<-1> : tensor<2xi32>
  // expected-error @+1 {{lastValidKVIndex must satisfy 0 <= P < seq_len_k (16), got -1}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @view_sees_only_valid_p(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %all = arith.constant dense<[99, 3, 15, 16]> : tensor<4xi32>
  %p = "rock.view"(%all) {sizes = [array<i64: 2>], strides = [array<i64: 1>], offset = 1 : i64} : (tensor<4xi32>) -> tensor<2xi32>
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @view_sees_invalid_p(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  %all = arith.constant dense<[99, 3, 15, 16]> : tensor<4xi32>
  %p = "rock.view"(%all) {sizes = [array<i64: 2>], strides = [array<i64: 1>], offset = 2 : i64} : (tensor<4xi32>) -> tensor<2xi32>
  // expected-error @+1 {{lastValidKVIndex must satisfy 0 <= P < seq_len_k (16), got 16}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @wide_p(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi64>) {
  // expected-error @+1 {{lastValidKVIndex must be i32, got i64}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi64>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @p_of_another_batch(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<3xi32>) {
  // expected-error @+1 {{lastValidKVIndex of shape [3] does not broadcast to [2]}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<3xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @p_of_rank_three(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2x1x1xi32>) {
  // expected-error @+1 {{lastValidKVIndex must have rank 1 or 2}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2x1x1xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @offset_per_kv_head(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %offset: tensor<2x2xi32>) {
  // expected-error @+1 {{prefixOffset of shape [2, 2] does not broadcast to [2, 4]}}
  %o = "rock.attention"(%q, %k, %v, %offset) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causal, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2x2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @float_first_index(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %first: tensor<2xf32>) {
  // expected-error @+1 {{firstValidKVIndex must be i32, got f32}}
  %o = "rock.attention"(%q, %k, %v, %first) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xf32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @offset_without_causal(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %offset: tensor<2xi32>) {
  // expected-error @+1 {{prefixOffset requires causal}}
  %o = "rock.attention"(%q, %k, %v, %offset) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @look_back_without_causal(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{causalLookBack requires causal}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causalLookBack = 1 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @negative_look_back(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{causalLookBack must be a non-negative i32, got -1}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causal, causalLookBack = -1 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}
