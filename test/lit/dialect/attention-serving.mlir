// RUN: rockgen-opt %s -split-input-file -verify-diagnostics

// The attentions here are in rock IR format 1: its migration must keep each error on its line.

func.func @unknown_extra(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<3xi32>) {
  // expected-error @+1 {{extras may name each of}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["pages"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<3xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @float_table(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<2x4xf32>) {
  // expected-error @+1 {{blockTable must be one of i32, i64}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["blockTable"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<2x4xf32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @table_of_another_batch(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<3x4xi32>) {
  // expected-error @+1 {{Q has batch size 2, but blockTable has 3}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["blockTable"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<3x4xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @pools_differ(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<5x2x32x8xf16>,
    %x0: tensor<2x4xi32>) {
  // expected-error @+1 {{K has 2 pages, but V has 5}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["blockTable"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<5x2x32x8xf16>, tensor<2x4xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @packed_with_a_batch(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<3xi32>) {
  // expected-error @+1 {{with cuSeqlensQ, Q holds all sequences in one batch entry}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["cuSeqlensQ"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<3xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @sinks_of_other_heads(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<2xf32>) {
  // expected-error @+1 {{sinks must have shape [4]}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["sinks"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<2xf32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @scale_of_other_keys(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<1x1x5xf32>) {
  // expected-error @+1 {{keyScale of shape [1, 1, 5] does not broadcast}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["keyScale"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<1x1x5xf32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @unnamed_scalar(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: f32) {
  // expected-error @+1 {{a scalar must be an argument of the function, with a rock.name}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["valueScale"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, f32) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @size_without_blocks(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{blockSize and the sparse blocks need each other}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {blockSize = array<i64: 16, 16>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @counts_alone(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<1x1x1xi32>) {
  // expected-error @+1 {{takes blockMask, or blockCounts and blockIndices}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {blockSize = array<i64: 16, 16>, extras = ["blockCounts"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<1x1x1xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @small_blocks(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<1x1x1x1xi1>) {
  // expected-error @+1 {{both multiples of 16}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {blockSize = array<i64: 16, 8>, extras = ["blockMask"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<1x1x1x1xi1>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @mask_of_other_blocks(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>,
    %x0: tensor<1x1x1x3xi1>) {
  // expected-error @+1 {{blockMask of shape [1, 1, 1, 3] does not broadcast}}
  %o = "rock.attention"(%q, %k, %v, %x0) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {blockSize = array<i64: 16, 16>, extras = ["blockMask"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<1x1x1x3xi1>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @fp8_without_weights(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf8E4M3FN>,
    %v: tensor<2x2x32x8xf8E4M3FN>) {
  // expected-error @+1 {{an fp8 V needs probabilityType}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf8E4M3FN>, tensor<2x2x32x8xf8E4M3FN>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @long_v(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{headDimV must be from 1 to V's 8}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {headDimV = 9, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @no_splits(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{mergedSplits must be positive}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {mergedSplits = 0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @bottom_right_alone(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x32x8xf16>,
    %v: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{bottomRight requires causal}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {bottomRight, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @unknown_extent(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8]},
    %v: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8]}) {
  // expected-error @+1 {{the function has no integer argument named 'keys'}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x?x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @other_extent(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8]},
    %v: tensor<2x2x?x8xf16> {rock.shape = [2, 2, ["+", "keys", 1], 8]},
    %n: i32 {rock.name = "keys", rock.range = [1, 99]}) {
  // expected-error @+1 {{K has keys keys, but V has (keys + 1)}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x?x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @shape_against_type(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x?x8xf16> {rock.shape = [2, 3, "keys", 8]},
    %v: tensor<2x2x?x8xf16> {rock.shape = [2, 3, "keys", 8]},
    %n: i32 {rock.name = "keys", rock.range = [1, 99]}) {
  // expected-error @+1 {{rock.shape [2, 3, keys, 8] does not fit}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x?x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @dynamic_heads(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x?x32x8xf16> {rock.shape = [2, "keys", 32, 8]},
    %v: tensor<2x?x32x8xf16> {rock.shape = [2, "keys", 32, 8]},
    %n: i32 {rock.name = "keys", rock.range = [1, 99]}) {
  // expected-error @+1 {{head counts, head dims and the page size must be static}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x?x32x8xf16>, tensor<2x?x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @typical_out_of_range(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8]},
    %v: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8]},
    %n: i32 {rock.name = "keys", rock.range = [1, 99], rock.typical = 100}) {
  // expected-error @+1 {{needs a rock.typical inside its rock.range}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x?x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @negative_stride(
    %q: tensor<2x4x3x8xf16>,
    %k: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8], rock.strides = [0, 0, -8, 1]},
    %v: tensor<2x2x?x8xf16> {rock.shape = [2, 2, "keys", 8], rock.strides = [0, 0, -8, 1]},
    %n: i32 {rock.name = "keys", rock.range = [1, 99]}) {
  // expected-error @+1 {{rock.strides must not be negative}}
  %o = "rock.attention"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>}
    : (tensor<2x4x3x8xf16>, tensor<2x2x?x8xf16>, tensor<2x2x?x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @wrapsPages_alone(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{wrapsPages requires blockTable}}
  %o = "rock.attention"(%q, %k, %k) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {wrapsPages, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @wraps_and_checks(%q: tensor<2x4x3x8xf16>, %k: tensor<5x2x16x8xf16>, %table: tensor<2x3xi32>) {
  // expected-error @+1 {{cannot have both wrapsPages and checksPages}}
  %o = "rock.attention"(%q, %k, %k, %table) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {wrapsPages, checksPages, extras = ["blockTable"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<5x2x16x8xf16>, tensor<5x2x16x8xf16>, tensor<2x3xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @invertsBlockMask_alone(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x32x8xf16>) {
  // expected-error @+1 {{invertsBlockMask requires blockMask}}
  %o = "rock.attention"(%q, %k, %k) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {invertsBlockMask, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @window_start_alone(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x32x8xf16>, %start: tensor<2x1xi32>) {
  // expected-error @+1 {{windowStart requires slidingWindowLookBack}}
  %o = "rock.attention"(%q, %k, %k, %start) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {extras = ["windowStart"], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<2x1xi32>) -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @wide_window_start(
    %q: tensor<2x4x3x8xf16>, %k: tensor<2x2x32x8xf16>, %p: tensor<2xi32>, %start: tensor<2x1xi64>) {
  // expected-error @+1 {{windowStart must be}}
  %o = "rock.attention"(%q, %k, %k, %p, %start) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 3 : i32, extras = ["windowStart"],
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>, resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<2xi32>, tensor<2x1xi64>)
      -> tensor<2x4x3x8xf16>
  return
}

// -----

func.func @window_start_of_three_sequences(
    %q: tensor<2x4x3x8xf16>, %k: tensor<2x2x32x8xf16>, %p: tensor<2xi32>, %start: tensor<3x1xi32>) {
  // expected-error @+1 {{windowStart}}
  %o = "rock.attention"(%q, %k, %k, %p, %start) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {slidingWindowLookBack = 3 : i32, extras = ["windowStart"],
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>, resultSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x4x3x8xf16>, tensor<2x2x32x8xf16>, tensor<2x2x32x8xf16>, tensor<2xi32>, tensor<3x1xi32>)
      -> tensor<2x4x3x8xf16>
  return
}
