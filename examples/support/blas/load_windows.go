//go:build amd64 || arm64

package blas

import (
	"fmt"
	"path/filepath"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/windows"
)

// open does not search the working directory, where anyone might have left a library.
func open(name string) (uintptr, error) {
	flags := uintptr(windows.LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)
	if filepath.IsAbs(name) {
		flags |= windows.LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR // cuBLAS needs the libraries beside it
	}
	lib, err := windows.LoadLibraryEx(name, 0, flags)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", name, err)
	}
	return uintptr(lib), nil
}

func register(fn any, lib uintptr, symbol string) error {
	addr, err := windows.GetProcAddress(windows.Handle(lib), symbol)
	if err == nil {
		purego.RegisterFunc(fn, addr)
	}
	return err
}
