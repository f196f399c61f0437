package main

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"image"
	"image/color/palette"
	"image/draw"
	"image/jpeg"
	"image/png"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/examples/support/testdev"
)

func encodePNG(t *testing.T, img image.Image) []byte {
	var b bytes.Buffer
	testdev.OK(t, png.Encode(&b, img))
	return b.Bytes()
}

func writeFile(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "in")
	testdev.OK(t, os.WriteFile(path, data, 0o600))
	return path
}

func wantFailure(t *testing.T, err, want error, status int) {
	t.Helper()
	testdev.Is(t, "error", err, want)
	var stderr strings.Builder
	if got := exitStatus(err, &stderr); got != status || strings.Count(stderr.String(), "\n") != 1 {
		t.Errorf("status %d and %q; want %d and one line", got, stderr.String(), status)
	}
}

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	if left := testdev.Must(os.ReadDir(dir))(t); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestFormats(t *testing.T) {
	src := generate(33, 17)
	r := src.Rect
	var photo bytes.Buffer
	testdev.OK(t, jpeg.Encode(&photo, src, nil))
	files := map[string][]byte{
		"jpeg":  photo.Bytes(),
		"alpha": encodePNG(t, &image.NRGBA{Pix: noise(33, 17).Pix, Stride: src.Stride, Rect: r}),
	}
	for name, img := range map[string]draw.Image{
		"rgb": image.NewRGBA(r), "rgb16": image.NewRGBA64(r),
		"grey": image.NewGray(r), "grey16": image.NewGray16(r),
		"paletted": image.NewPaletted(r, palette.WebSafe),
	} {
		draw.Draw(img, r, src, image.Point{}, draw.Src)
		files[name] = encodePNG(t, img)
	}
	for name, data := range files {
		t.Run(name, func(t *testing.T) {
			in, out := writeFile(t, data), filepath.Join(t.TempDir(), "out.png")
			testdev.OK(t, run(t.Context(), []string{"-backend=sim", "-steps=2", "-in", in, "-out", out}, io.Discard))
			before, after := testdev.Must(loadPicture(in))(t), testdev.Must(loadPicture(out))(t)
			if after.Rect != r {
				t.Fatalf("wrote %v, want %v", after.Rect, r)
			}
			testdev.OK(t, check(t.Context(), before, after, 2))
		})
	}
}

func TestReport(t *testing.T) {
	var out strings.Builder
	in := writeFile(t, encodePNG(t, generate(8, 8)))
	testdev.OK(t, run(t.Context(), []string{"-in", in}, &out))
	for _, want := range []string{"(auto)", "device 1", "8/8", "moved", "hits", "evictions", "matches"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
	if strings.Contains(out.String(), "\r") || strings.Count(out.String(), "step") != 4 {
		t.Errorf("untidy progress: %q", &out)
	}
}

func TestHelp(t *testing.T) {
	var out strings.Builder
	if status := exitStatus(run(t.Context(), []string{"-h"}, &out), &out); status != 0 || !strings.Contains(out.String(), "-budget") {
		t.Errorf("status %d, output %q", status, &out)
	}
}

func TestBadInput(t *testing.T) {
	good := encodePNG(t, generate(8, 8))
	huge := bytes.Clone(good)
	binary.BigEndian.PutUint32(huge[16:], 1<<20) // IHDR's width, height and checksum
	binary.BigEndian.PutUint32(huge[20:], 1<<20)
	binary.BigEndian.PutUint32(huge[29:], crc32.ChecksumIEEE(huge[12:29]))
	in, dir := writeFile(t, good), t.TempDir()

	for name, c := range map[string]struct {
		arg  string
		want error
	}{
		"text":             {"-in=" + writeFile(t, []byte("no picture here")), errNotImage},
		"empty":            {"-in=" + writeFile(t, nil), errNotImage},
		"truncated":        {"-in=" + writeFile(t, good[:len(good)-30]), errNotImage},
		"directory":        {"-in=" + dir, errNotImage},
		"missing":          {"-in=" + filepath.Join(dir, "none"), fs.ErrNotExist},
		"huge":             {"-in=" + writeFile(t, huge), errTooLarge},
		"out in nothing":   {"-out=" + filepath.Join(dir, "none", "out.png"), errOutput},
		"out is directory": {"-out=" + dir, errOutput},
		"trace in nothing": {"-trace=" + filepath.Join(dir, "none", "t.json"), errOutput},
		"bad address":      {"-http=a:b:c", errListen},
		"bad port":         {"-http=:99999", errListen},
		"unknown flag":     {"-radius=2", errUsage},
		"argument":         {"photo.png", errUsage},
		"negative steps":   {"-steps=-1", errUsage},
		"bad size":         {"-budget=lots", errUsage},
		"small budget":     {"-budget=511", errBudget},
		"large budget":     {"-budget=1TiB", errBudget},
		"unknown backend":  {"-backend=vulkan", backend.ErrUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			args := []string{"-backend=sim", "-in", in, "-out", filepath.Join(dir, "out.png"), c.arg}
			wantFailure(t, run(t.Context(), args, io.Discard), c.want, 2)
			wantEmpty(t, dir)
		})
	}
}
