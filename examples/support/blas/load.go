package blas

import (
	"cmp"
	"errors"
	"fmt"
)

// bind loads the first of the named libraries that the system can load, and makes each of
// funcs, a pointer to a Go func with the type of the C prototype, call the function of its name.
// The library is never unloaded, because it may keep threads of its own.
func bind(names []string, funcs map[string]any) error {
	var first error
	for _, name := range names {
		lib, err := open(name)
		if err != nil {
			first = cmp.Or(first, err)
			continue
		}
		for symbol, fn := range funcs {
			if err := register(fn, lib, symbol); err != nil {
				return fmt.Errorf("%s has no function %s: %w", name, symbol, err)
			}
		}
		return nil
	}
	return cmp.Or(first, errors.New("no such library for this system"))
}
