// RUN: rockgen-opt %s --split-input-file --verify-diagnostics

func.func @narrow_gradient(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x8xf16>) {
  // expected-error @+1 {{dO must be f16 of shape [1, 2, 8, 16]}}
  %d:3 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x8xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>)
  return
}

// -----

func.func @gradient_per_query_head(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>) {
  // expected-error @+1 {{dK must be f16 of shape [1, 1, 8, 16]}}
  %d:3 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>)
  return
}

// -----

func.func @no_sinks(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>) {
  // expected-error @+1 {{the sinks' gradient requires sinks}}
  %d:4 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 1, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<2xf32>)
  return
}

// -----

func.func @forward_only(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>) {
  // expected-error @+1 {{cannot have zeroesNanRows}}
  %d:3 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {zeroesNanRows, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>)
  return
}

// -----

func.func @rule_of_the_attention(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>) {
  // expected-error @+1 {{causalLookBack requires causal}}
  %d:3 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causalLookBack = 3 : i32, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>)
  return
}

// -----

func.func @half_planned(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>) {
  // expected-error @+1 {{arch and tiling need each other}}
  %d:3 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>)
  return
}

// -----

func.func @unnumbered(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>, %bias: tensor<1x1x8x8xf32>) {
  // expected-error @+1 {{gradientsOf must number another score input for each further result}}
  %d:4 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do, %bias) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x: f32):
    %sum = arith.addf %s, %x : f32
    "rock.yield"(%sum) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 1>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>, tensor<1x1x8x8xf32>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x8xf32>)
  return
}

// -----

func.func @of_a_mask(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>, %bias: tensor<1x1x8x8xi1>) {
  // expected-error @+1 {{score input 0 has no gradient, as it holds no floats}}
  %d:4 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do, %bias) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x: i1):
    "rock.yield"(%s) : (f32) -> ()
  }) {gradientsOf = array<i64: 0>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 1>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>, tensor<1x1x8x8xi1>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x8xf32>)
  return
}

// -----

func.func @misshapen(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>, %bias: tensor<1x1x8x8xf32>) {
  // expected-error @+1 {{the gradient of score input 0 of shape [1, 1, 8, 4] does not broadcast}}
  %d:4 = "rock.attention_backward"(%q, %k, %v, %o, %lse, %do, %bias) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x: f32):
    %sum = arith.addf %s, %x : f32
    "rock.yield"(%sum) : (f32) -> ()
  }) {gradientsOf = array<i64: 0>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 1, 1, 0, 1>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>, tensor<1x1x8x8xf32>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x4xf32>)
  return
}
