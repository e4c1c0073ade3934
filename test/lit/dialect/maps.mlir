// RUN: rockgen-opt %s --split-input-file --verify-diagnostics --fuse-tosa | FileCheck %s

// CHECK-LABEL: @centred
// CHECK: "rock.map"
// CHECK: "rock.reduce"({{.*}}) {kind = "maximumf"}
// CHECK: arith.subf
// CHECK: columns = [1 : i32], {{.*}}shape = [4 : i32, 8 : i32]
// CHECK-NOT: tosa.
func.func @centred(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %m = tosa.reduce_max %x {axis = 1 : i32} : (tensor<4x8xf32>) -> tensor<4x1xf32>
  %y = tosa.sub %x, %m : (tensor<4x8xf32>, tensor<4x1xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

func.func @count() -> tensor<5xi32> {
  // expected-error @below {{the result must have as many elements as [4]}}
  %y = "rock.map"() ({
  ^bb0(%i: i32):
    "rock.yield"(%i) : (i32) -> ()
  }) {operandSegmentSizes = array<i32: 0>, shape = [4]} : () -> tensor<5xi32>
  return %y : tensor<5xi32>
}

// -----

func.func @no_columns() -> tensor<4xi32> {
  // expected-error @below {{the element region cannot hold this rock.reduce}}
  %y = "rock.map"() ({
  ^bb0(%i: i32):
    %s = "rock.reduce"(%i) {kind = "addi"} : (i32) -> i32
    "rock.yield"(%s) : (i32) -> ()
  }) {operandSegmentSizes = array<i32: 0>, shape = [4]} : () -> tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

func.func @kind() -> tensor<4xi32> {
  %y = "rock.map"() ({
  ^bb0(%i: i32):
    // expected-error @below {{the kind for i32 must be one of addi}}
    %s = "rock.reduce"(%i) {kind = "addf"} : (i32) -> i32
    "rock.yield"(%s) : (i32) -> ()
  }) {columns = [0], operandSegmentSizes = array<i32: 0>, shape = [4]} : () -> tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

func.func @row_result() -> tensor<1xi32> {
  // expected-error @below {{rowResult needs a value that is the same in a whole row}}
  %y = "rock.map"() ({
  ^bb0(%i: i32):
    "rock.yield"(%i) : (i32) -> ()
  }) {columns = [0], operandSegmentSizes = array<i32: 0>, rowResult, shape = [4]} : () -> tensor<1xi32>
  return %y : tensor<1xi32>
}

// -----

func.func @indices(%old: tensor<2x4xi32>) -> tensor<2x4xi32> {
  // expected-error @below {{the element region must yield i32, i32, i32}}
  %y = "rock.scatter"(%old) ({
  ^bb0(%i: i32):
    "rock.yield"(%i, %i) : (i32, i32) -> ()
  }) {operandSegmentSizes = array<i32: 1, 0>, shape = [4]} : (tensor<2x4xi32>) -> tensor<2x4xi32>
  return %y : tensor<2x4xi32>
}
