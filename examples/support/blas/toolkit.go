package blas

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
)

// cublasPaths returns where to look for a cuBLAS that the installed driver can run.
func cublasPaths() (paths []string, err error) {
	// Let cumem load the driver first. It guards Go's signal handlers meanwhile, and its error
	// says what to install.
	if _, err := cumem.Devices(); err != nil {
		return nil, err
	}
	driver, pattern := "libcuda.so.1", "libcublas.so.%d"
	if runtime.GOOS == "windows" {
		driver, pattern = "nvcuda.dll", "cublas64_%d.dll"
	}
	var getVersion func(version *int32) int32
	if err := bind([]string{driver}, map[string]any{"cuDriverGetVersion": &getVersion}); err != nil {
		return nil, err
	}
	var version int32
	if status := getVersion(&version); status != 0 {
		return nil, &device.CallError{Call: "cuDriverGetVersion", Code: int(status), Name: "a CUresult"}
	}
	for _, dir := range toolkitDirs() {
		for major := version / 1000; major >= 11; major-- { // a newer one needs a newer driver
			paths = append(paths, filepath.Join(dir, fmt.Sprintf(pattern, major)))
		}
	}
	return paths, nil
}

// toolkitDirs returns the folders of the toolkit that the user named, then "" for the loader's
// own search, then those of the toolkits in the usual places. cumem looks for NVRTC in the same order.
func toolkitDirs() (dirs []string) {
	within, usual, versions := []string{"lib64", "lib"}, []string{"", "/usr/local/cuda/lib64"}, "/usr/local/cuda-*/lib64"
	if runtime.GOOS == "windows" {
		within, usual, versions = []string{`bin\x64`, "bin"}, []string{""}, ""
		if root := os.Getenv("CUDA_PATH"); root != "" {
			versions = filepath.Join(root, "..", "v*", "bin")
		}
	}
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH")} {
		for _, sub := range within {
			if root != "" {
				dirs = append(dirs, filepath.Join(root, sub))
			}
		}
	}
	others, _ := filepath.Glob(versions) // fails only for a bad pattern
	slices.Reverse(others)               // the newest major version first
	return slices.Concat(dirs, usual, others)
}
