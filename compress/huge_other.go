//go:build !linux

package compress

func preferHugePages([]byte) {}
