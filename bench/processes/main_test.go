package main

import (
	"os/exec"
	"runtime"
	"strings"
	"testing"
)

func TestRun(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("sharing needs Linux")
	}
	out, err := exec.Command("go", "run", ".", "-backend", "sim", "-mib", "8", "-frame", "1", "-frames", "3").CombinedOutput()
	for _, want := range []string{"lost 8 MiB, and 8 MiB crossed", "lacks 0 MiB", "and 0 B crossed", "and 2097152 B crossed"} {
		if err != nil || !strings.Contains(string(out), want) {
			t.Fatalf("want %q, got %v and:\n%s", want, err, out)
		}
	}
}
