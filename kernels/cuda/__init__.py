"""CUDA C++, generated from plans. The headers here are the library that it is written in."""
