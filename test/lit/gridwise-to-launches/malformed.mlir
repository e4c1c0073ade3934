// RUN: rockgen-opt %s --gridwise-to-gpu -split-input-file -verify-diagnostics

func.func @unknown_kind() {
  // expected-error @+1 {{has the unknown kind 'sort'; the kinds are block_index}}
  %r = "rock.step"() {kind = "sort", name = "f", arch = "gfx942", work = {}, grid = array<i64: 1, 1, 1>,
    block = array<i64: 1, 1, 1>, resultSegmentSizes = array<i32: 1, 0, 0>} : () -> tensor<1xi32>
  return
}

// -----

func.func @empty_work() {
  // expected-error @+1 {{has work that does not describe a kernel of kind 'merge'}}
  %r = "rock.step"() {kind = "merge", name = "f", arch = "gfx942", work = {}, grid = array<i64: 1, 1, 1>,
    block = array<i64: 1, 1, 1>, resultSegmentSizes = array<i32: 1, 0, 0>} : () -> tensor<1xi32>
  return
}
