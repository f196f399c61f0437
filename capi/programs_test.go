//go:build cgo && linux

package main

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/residency/residency/internal/testdev"
)

// TestPrograms builds the library as a user does, and runs C programs against it.
func TestPrograms(t *testing.T) {
	dir := t.TempDir()
	library, driver := filepath.Join(dir, "libresidency.so"), filepath.Join(dir, "libcuda.so.1")
	run(t, "go", "build", "-buildmode=c-shared", "-o", library, ".")
	testdev.Compile(t, "standin.c", driver, "-Wl,-soname,libcuda.so.1")

	for source, want := range map[string]string{
		"example/example.c": "2 2097150, uploaded 4 MiB\n",
		"testdata/misuse.c": "ok\n",
		"testdata/cuda.c":   "ok\n",
	} {
		t.Run(source, func(t *testing.T) {
			program := filepath.Join(t.TempDir(), "program")
			run(t, "cc", "-Wall", "-Wextra", "-Werror", "-pthread", "-I.", "-o", program, source, library, driver, "-Wl,-rpath,"+dir)
			if got := run(t, program); got != want {
				t.Errorf("printed %q, want %q", got, want)
			}
		})
	}
}

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}
