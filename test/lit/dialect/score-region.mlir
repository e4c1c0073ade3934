// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// What the score region may hold.

func.func @no_block(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must have one block}}
  %o = "rock.attention"(%q, %k, %v) ({
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @no_indices(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must take (f32, i32, i32, i32, i32), got (f32)}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @other_terminator(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must end in rock.yield}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    llvm.unreachable
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @yields_an_index(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must yield one f32}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%j) : (i32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @unsupported_op(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region cannot hold this math.atan}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    %t = math.atan %s : f32
    "rock.yield"(%t) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @tensor_op(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region cannot hold this arith.constant}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    %t = arith.constant dense<0.0> : tensor<4xf32>
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @hidden_score(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // The first value is a visible key's score, and the second any key's.
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s, %s) : (f32, f32) -> ()
  }) {hiddenScore = -1.0e9, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @hidden_score_with_one_value(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must yield 2 f32}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {hiddenScore = -1.0e9, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @two_values_without_hidden_score(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{the score region must yield one f32}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s, %s) : (f32, f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @infinite_hidden_score(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{hiddenScore must be finite}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s, %s) : (f32, f32) -> ()
  }) {hiddenScore = 0xFFF0000000000000 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}

// -----

func.func @hidden_score_with_aligned_rows(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x16x8xf16>, %v: tensor<2x2x16x6xf16>) {
  // expected-error @+1 {{hiddenScore excludes alignedRows}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s, %s) : (f32, f32) -> ()
  }) {alignedRows, hiddenScore = -1.0e9, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x16x8xf16>, tensor<2x2x16x6xf16>) -> tensor<2x4x3x6xf16>
  return
}
