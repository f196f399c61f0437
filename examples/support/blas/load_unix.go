//go:build (linux || darwin) && (amd64 || arm64)

package blas

import "github.com/ebitengine/purego"

func open(name string) (uintptr, error) {
	return purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
}

func register(fn any, lib uintptr, symbol string) error {
	addr, err := purego.Dlsym(lib, symbol)
	if err == nil {
		purego.RegisterFunc(fn, addr)
	}
	return err
}
