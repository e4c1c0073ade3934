// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// Shapes and types of an attention's operands and results.

func.func @unranked(%q: tensor<*xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{Q must be a ranked tensor}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<*xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @rank_three(%q: tensor<8x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{Q must have rank 4}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<8x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @dynamic_extent(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x?x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{K must have positive, static extents}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @other_batch(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<1x2x16x6xf16>) {
  // expected-error @+1 {{Q has batch size 2, but V has 1}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<1x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @indivisible_heads(%q: tensor<2x4x3x8xf16>, %k: tensor<2x3x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{Q's 4 heads are not divisible by K's 3}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x3x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @other_head_dim(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x4xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{Q has head dim 8, but K has 4}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x4xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @other_key_count(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x15x6xf16>) {
  // expected-error @+1 {{K has 16 keys, but V has 15}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x15x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @half_quantised(%q: tensor<2x4x3x8xi8>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{Q and K must both be i8 or both be one of f16, bf16, f32, got i8 and f16}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xi8>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @scaled_i8(%q: tensor<2x4x3x8xi8>, %k: tensor<2x2x16x8xi8>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{an i8 product is scaled in the score region}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xi8>, tensor<2x2x16x8xi8>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @integer_values(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xi8>) {
  // expected-error @+1 {{an i8 V needs probabilityType}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xi8>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @wide_lse(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{LSE must be one of f16, bf16, f32, got f64}}
  %o, %lse = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> (tensor<2x4x3x6xf16>, tensor<2x4x3xf64>)
  return
}

// -----

func.func @output_of_k_width(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{O must have shape [2, 4, 3, 6], got [2, 4, 3, 8]}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @lse_of_other_rows(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{LSE must have shape [2, 4, 3] to fit O, got [2, 4, 4]}}
  %o, %lse = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> (tensor<2x4x3x6xf16>, tensor<2x4x4xf32>)
  return
}

// -----

func.func @score_input_of_other_rows(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %in0: tensor<1x1x2x16xf16>) {
  // expected-error @+1 {{score input 0 of shape [1, 1, 2, 16] does not broadcast to [2, 4, 3, 16]}}
  %o = "rock.attention"(%q, %k, %v, %in0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x0: f16):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<1x1x2x16xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @too_few_segments(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{requires operandSegmentSizes with 23 entries}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @operand_in_no_segment(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>, %p: tensor<2xi32>) {
  // expected-error @+1 {{operandSegmentSizes does not describe the op's 4 values}}
  %o = "rock.attention"(%q, %k, %v, %p) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>, tensor<2xi32>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @missing_result(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{resultSegmentSizes does not describe the op's 1 values}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 1>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}
