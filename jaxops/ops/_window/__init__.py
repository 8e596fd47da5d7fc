"""Window-transformer layers. One kernel runs any of their stages, on packed weights."""
