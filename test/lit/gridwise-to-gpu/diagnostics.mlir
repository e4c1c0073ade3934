// RUN: rockgen-opt %s --gridwise-to-gpu -split-input-file -verify-diagnostics

!t = tensor<1x1x64x64xf16>
func.func @unknown_arch(%x: !t) -> !t {
  // expected-error @+1 {{unknown arch 'gfx803'; the known ones are gfx908}}
  %o = "rock.gridwise_attention"(%x, %x, %x) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx803", tiling = {}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>} : (!t, !t, !t) -> !t
  return %o : !t
}

// -----

!t = tensor<1x1x64x64xf16>
func.func @incomplete_tiling(%x: !t) -> !t {
  // expected-error @+1 {{the tiling lacks blockN}}
  %o = "rock.gridwise_attention"(%x, %x, %x) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", tiling = {blockM = 64}, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>} : (!t, !t, !t) -> !t
  return %o : !t
}

// -----

!t = tensor<1x1x64x64xf16>
func.func @instruction_of_another_chip(%x: !t) -> !t {
  // expected-error @+1 {{gfx942 has no 16x16x32 instruction for these types}}
  %o = "rock.gridwise_attention"(%x, %x, %x) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>,
      tiling = {blockM = 64, blockN = 64, blockD = 64, blockDv = 64, waves = 4, keyWaves = 1, matrix = "16x16x32",
                stages = 1, packedHeads = 1}} : (!t, !t, !t) -> !t
  return %o : !t
}

// -----

!t = tensor<1x1x64x64xf16>
func.func @too_much_lds(%x: !t) -> !t {
  // expected-error @+1 {{needs 131072 bytes of LDS, and gfx942 has 65536}}
  %o = "rock.gridwise_attention"(%x, %x, %x) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {arch = "gfx942", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>,
      tiling = {blockM = 64, blockN = 256, blockD = 64, blockDv = 64, waves = 4, keyWaves = 1, matrix = "16x16x16",
                stages = 2, packedHeads = 1}} : (!t, !t, !t) -> !t
  return %o : !t
}

// -----

func.func @view_without_attention(%x: tensor<8xf16>) -> tensor<4xf16> {
  // expected-error @+1 {{must stand directly before or after an attention}}
  %v = "rock.view"(%x) {sizes = [array<i64: 4>], strides = [array<i64: 2>]} : (tensor<8xf16>) -> tensor<4xf16>
  return %v : tensor<4xf16>
}
