// Each attention's line names its own operands, whatever the input called them and however often one value occurs.
// RUN: rockgen-opt %s | rockgen-opt | FileCheck %s
// RUN: rockgen-opt %s --rock-to-gridwise -mlir-print-op-generic -mlir-print-debuginfo | FileCheck %s
// RUN: rockgen %s --emit=gridwise | FileCheck %s

!t = tensor<1x1x16x16xf16>
!p = tensor<1xi32>
func.func @two(%x: !t, %prefixOffset: !p, %lastValidKVIndex: tensor<1xf32>) -> !t {
  // CHECK: attention"{{.*}} lastValidKVIndex = %arg1, firstValidKVIndex = %arg1{{$}}
  %a = "rock.attention"(%x, %x, %x, %prefixOffset, %prefixOffset) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>} : (!t, !t, !t, !p, !p) -> !t
  // CHECK-NOT: lastValidKVIndex
  // CHECK: attention"{{.*}} values = %arg0, prefixOffset = %arg1, sinks = %arg2{{$}}
  // CHECK-NOT: lastValidKVIndex
  %o = "rock.attention"(%a, %x, %x, %prefixOffset, %lastValidKVIndex) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "rock.yield"(%s) : (f32) -> ()
  }) {causal, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
      resultSegmentSizes = array<i32: 1, 0>} : (!t, !t, !t, !p, tensor<1xf32>) -> !t
  return %o : !t
}
