"""The `migraphx` dialect, in which MIGraphX hands its graphs to rocMLIR, as a front end that gives TOSA."""
