// Each stage of a backward pass prints, parses back and runs alone.

// RUN: rockgen-opt %s --rock-to-gridwise -arch gfx942 > %t.gridwise
// RUN: FileCheck %s --check-prefix=GRIDWISE < %t.gridwise
// GRIDWISE: "rock.attention_backward"{{.*}} sinks = %arg3, output = %arg4, lse = %arg5, outputGradient = %arg6, scoreInputs = %arg7
// GRIDWISE: arch = "gfx942", causal, gradientsOf = array<i64: 0>{{.*}} tiling = {

// RUN: rockgen-opt %t.gridwise --gridwise-to-launches > %t.steps
// RUN: FileCheck %s --check-prefix=STEPS < %t.steps
// STEPS:     kind = "row_terms", name = "train_rows"
// STEPS:     kind = "lost_sums"{{.*}} name = "train_sums"{{.*}} updates = 3
// STEPS:     kind = "map"{{.*}} name = "train_sinks"
// STEPS-NOT: rock.attention_backward

// RUN: rockgen-opt %t.steps --gridwise-to-gpu | rockgen-opt | FileCheck %s --check-prefix=GPU
// GPU-DAG: gpu.func @train_rows
// GPU-DAG: kernel = @rock_kernels::@train_rows

func.func @train(%q: tensor<1x2x8x16xf16>, %k: tensor<1x1x8x16xf16>, %v: tensor<1x1x8x16xf16>, %sinks: tensor<2xf32>, %o: tensor<1x2x8x16xf16>, %lse: tensor<1x2x8xf32>, %do: tensor<1x2x8x16xf16>, %bias: tensor<1x1x8x8xf32>) -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<2xf32>, tensor<1x1x8x8xf32>) {
  %d:5 = "rock.attention_backward"(%q, %k, %v, %sinks, %o, %lse, %do, %bias) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %x: f32):
    %sum = arith.addf %s, %x : f32
    "rock.yield"(%sum) : (f32) -> ()
  }) {causal, gradientsOf = array<i64: 0>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
      : (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<2xf32>, tensor<1x2x8x16xf16>, tensor<1x2x8xf32>, tensor<1x2x8x16xf16>, tensor<1x1x8x8xf32>)
      -> (tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<2xf32>, tensor<1x1x8x8xf32>)
  return %d#0, %d#1, %d#2, %d#3, %d#4 : tensor<1x2x8x16xf16>, tensor<1x1x8x16xf16>, tensor<1x1x8x16xf16>, tensor<2xf32>, tensor<1x1x8x8xf32>
}
