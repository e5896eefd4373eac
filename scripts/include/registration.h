// Stands in for the header of this name that kernel-builder supplies.
#pragma once

#include <Python.h>

// torch's macros paste their first argument, so a name that is itself a macro has to be expanded one level up.
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

// An empty Python module: importing it loads the library, whose static initialisers register the operators.
#define REGISTER_EXTENSION(name) MAMBA3_EMPTY_MODULE(name)
#define MAMBA3_EMPTY_MODULE(name)                                   \
  PyMODINIT_FUNC PyInit_##name() {                                  \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, #name}; \
    return PyModule_Create(&definition);                            \
  }
