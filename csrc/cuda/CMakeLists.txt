set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Static, so that the module loads beside any torch build, or with no driver at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

pybind11_add_module(_cuda NO_EXTRAS bindings.cpp engine.cu)

list(JOIN FASTSDE_WARNINGS "," host_warnings)
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${FASTSDE_WARNINGS}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_warnings};-lineinfo;--threads=2>")
if(FASTSDE_WERROR)
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
# Keeps our CUDA runtime's symbols apart from those of torch's.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
