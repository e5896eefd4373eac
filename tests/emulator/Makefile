# Compiles the CUDA sources for the CPU. conftest.py runs this from the repository's root, with TORCH set to
# torch's folder. The headers under include/ come first, and so replace CUDA's and the PTX primitives.
HERE := tests/emulator
OUT := build/.objects/emulated
SOURCES := $(shell find kernel-src -name '*.cu' -not -path '*/device/*') torch-ext/torch_binding.cpp $(HERE)/threads.cpp
OBJECTS := $(SOURCES:%=$(OUT)/%.o)
FLAGS := -std=c++17 -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing -I$(HERE)/include -Ikernel-src \
	-isystem $(TORCH)/include -DCUDA_KERNEL -DTORCH_EXTENSION_NAME=_mamba3_emulated \
	-DTORCH_TARGET_VERSION=0x020b000000000000

$(OUT)/library.so: $(OBJECTS)
	$(CXX) -shared $^ -L$(TORCH)/lib -ltorch_cpu -o $@

$(OUT)/%.o: % $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -x c++ -c $< -o $@

-include $(OBJECTS:.o=.d)
