// RUN: rockgen-opt %s --tosa-to-rock | FileCheck %s

// A causal mask whose offset is a difference of sizes.
// CHECK-LABEL: func.func @causal
// CHECK-NEXT: "rock.view"({{.*}}sizes = {{\[}}["B"], array<i64: 1>, ["Sq"], array<i64: 8>]
// CHECK-NEXT: "rock.view"({{.*}}array<i64: 1>, ["Sk"]]}
// CHECK-NEXT: "rock.view"
// CHECK-NEXT: %[[OFFSET:.*]] = "rock.size"() {value = ["-", "Sk", "Sq"]}
// CHECK-NEXT: "rock.attention"({{.*}}prefixOffset = %[[OFFSET]]
// CHECK: causal
// CHECK-NEXT: "rock.place"
// CHECK-NEXT: return
func.func @causal(%q: tensor<?x?x8xf32> {rock.shape = ["B", "Sq", 8]}, %k: tensor<?x8x?xf32> {rock.shape = ["B", 8, "Sk"]},
                  %v: tensor<?x?x8xf32> {rock.shape = ["B", "Sk", 8]}, %B: i32 {rock.name = "B", rock.range = [1, 64]},
                  %Sq: i32 {rock.name = "Sq", rock.range = [1, 4096]}, %Sk: i32 {rock.name = "Sk", rock.range = [1, 4096]})
    -> (tensor<?x?x8xf32> {rock.shape = ["B", "Sq", 8]}) {
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
  %fill = "tosa.const"() {values = dense<0xFF800000> : tensor<1x1x1xf32>} : () -> tensor<1x1x1xf32>
  %placeholder = tosa.const_shape {values = dense<1> : tensor<3xindex>} : () -> !tosa.shape<3>
  %rows = "rock.iota"() {rock.shape = ["Sq"]} : () -> tensor<?xi64>
  %keys = "rock.iota"() {rock.shape = ["Sk"]} : () -> tensor<?xi64>
  %past = "rock.size"() {value = ["-", "Sk", "Sq"]} : () -> tensor<1xi64>
  %places = tosa.add %rows, %past {rock.shape = ["Sq"]} : (tensor<?xi64>, tensor<1xi64>) -> tensor<?xi64>
  %i = tosa.reshape %places, %placeholder {rock.shape = [1, "Sq", 1]} : (tensor<?xi64>, !tosa.shape<3>) -> tensor<1x?x1xi64>
  %j = tosa.reshape %keys, %placeholder {rock.shape = [1, 1, "Sk"]} : (tensor<?xi64>, !tosa.shape<3>) -> tensor<1x1x?xi64>
  %hidden = tosa.greater %j, %i {rock.shape = [1, "Sq", "Sk"]} : (tensor<1x1x?xi64>, tensor<1x?x1xi64>) -> tensor<1x?x?xi1>
  %qk = tosa.matmul %q, %k, %zero, %zero {rock.shape = ["B", "Sq", "Sk"]} : (tensor<?x?x8xf32>, tensor<?x8x?xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x?x?xf32>
  %s = tosa.select %hidden, %fill, %qk {rock.shape = ["B", "Sq", "Sk"]} : (tensor<1x?x?xi1>, tensor<1x1x1xf32>, tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %e = tosa.exp %s {rock.shape = ["B", "Sq", "Sk"]} : (tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %sum = tosa.reduce_sum %e {axis = 2 : i32, rock.shape = ["B", "Sq", 1]} : (tensor<?x?x?xf32>) -> tensor<?x?x1xf32>
  %inverse = tosa.reciprocal %sum {rock.shape = ["B", "Sq", 1]} : (tensor<?x?x1xf32>) -> tensor<?x?x1xf32>
  %p = tosa.mul %e, %inverse, %shift {rock.shape = ["B", "Sq", "Sk"]} : (tensor<?x?x?xf32>, tensor<?x?x1xf32>, tensor<1xi8>) -> tensor<?x?x?xf32>
  %o = tosa.matmul %p, %v, %zero, %zero {rock.shape = ["B", "Sq", 8]} : (tensor<?x?x?xf32>, tensor<?x?x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x?x8xf32>
  return %o : tensor<?x?x8xf32>
}
