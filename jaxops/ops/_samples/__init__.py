"""Each op's example calls, by family. Most sizes in the benchmarks are those of SAM 2."""
