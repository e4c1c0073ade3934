module {
  func.func @rock_attention(%arg0: tensor<4x3x16xf16>, %arg1: tensor<2x16x32xf16>, %arg2: tensor<2x32x16xf16>, %arg3: tensor<2xi32>) -> tensor<4x3x16xf16> attributes {rock.arch = "gfx942"} {
    %0 = "rock.view"(%arg0) {sizes = [array<i64: 2>, array<i64: 2>, array<i64: 3>, array<i64: 16>], strides = [array<i64: 96>, array<i64: 48>, array<i64: 16>, array<i64: 1>]} : (tensor<4x3x16xf16>) -> tensor<2x2x3x16xf16>
    %1 = "rock.view"(%arg1) {sizes = [array<i64: 2>, array<i64: 1>, array<i64: 32>, array<i64: 16>], strides = [array<i64: 512>, array<i64: 0>, array<i64: 1>, array<i64: 32>]} : (tensor<2x16x32xf16>) -> tensor<2x1x32x16xf16>
    %2 = "rock.view"(%arg2) {sizes = [array<i64: 2>, array<i64: 1>, array<i64: 32>, array<i64: 16>], strides = [array<i64: 512>, array<i64: 0>, array<i64: 16>, array<i64: 1>]} : (tensor<2x32x16xf16>) -> tensor<2x1x32x16xf16>
    %3 = "rock.view"(%arg3) {sizes = [array<i64: 2>, array<i64: 1>], strides = [array<i64: 1>, array<i64: 0>]} : (tensor<2xi32>) -> tensor<2x1xi32>
    %4 = "rock.attention"(%0, %1, %2, %3) ({
    ^bb0(%arg4: f32, %arg5: i32, %arg6: i32, %arg7: i32, %arg8: i32):
      "rock.yield"(%arg4) : (f32) -> ()
    }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>, slidingWindowLookBack = 5 : i32} : (tensor<2x2x3x16xf16>, tensor<2x1x32x16xf16>, tensor<2x1x32x16xf16>, tensor<2x1xi32>) -> tensor<2x2x3x16xf16>
    %5 = "rock.place"(%4) {sizes = [array<i64: 2>, array<i64: 2>, array<i64: 3>, array<i64: 16>], strides = [array<i64: 96>, array<i64: 48>, array<i64: 16>, array<i64: 1>]} : (tensor<2x2x3x16xf16>) -> tensor<4x3x16xf16>
    return %5 : tensor<4x3x16xf16>
  }
}
