package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/testdev"
)

func withHeader(header string, data int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, data))
}

func replacing(old, with string) func([]byte) []byte {
	return func(b []byte) []byte { return bytes.Replace(b, []byte(old), []byte(with), 1) }
}

func holding(b []byte) func([]byte) []byte { return func([]byte) []byte { return b } }

func TestDamagedFolderNamesTheCause(t *testing.T) {
	const shard, index = "model-1.safetensors", singleFile + ".index.json"
	for want, c := range map[string]struct {
		file string
		edit func([]byte) []byte // nil removes it
	}{
		"may be truncated":       {shard, func(b []byte) []byte { return b[:len(b)-1] }},
		"within its header":      {shard, func(b []byte) []byte { return b[:100] }},
		"truncated to 0 B":       {shard, holding(nil)},
		"oversized":              {shard, holding(bytes.Repeat([]byte{0xff}, 64))},
		"Git LFS":                {shard, holding([]byte("version https://git-lfs.github.com/spec/v1\n"))},
		"header is not valid":    {shard, holding(withHeader("<html>", 0))},
		"overlap":                {shard, holding(withHeader(`{"a":{"data_offsets":[0,8]},"b":{"data_offsets":[4,12]}}`, 12))},
		"outside the file":       {shard, holding(withHeader(`{"a":{"data_offsets":[0,9223372036854775807]}}`, 12))},
		"no range":               {shard, holding(withHeader(`{"a":{"data_offsets":[-4,0]}}`, 12))},
		"do not fit shape":       {shard, holding(withHeader(`{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, 0))},
		`type "I32"`:             {shard, replacing("F32", "I32")},
		"shard is missing":       {shard, nil},
		"nor its index":          {index, nil},
		"outside the folder":     {index, replacing(shard, "../x")},
		"has no tensor":          {index, replacing("model.norm", "other")},
		`architecture is "gpt2"`: {"config.json", replacing("llama", "gpt2")},
		"config.json implies":    {"config.json", replacing(`"intermediate_size":50`, `"intermediate_size":51`)},
		"a size is missing":      {"config.json", replacing(`"hidden_size":36,`, "")},
		"mlp_bias":               {"config.json", replacing(`{`, `{"mlp_bias":true,`)},
		"not saved as UTF-8":     {"config.json", holding([]byte("\xff\xfe{\x00}\x00"))},
		`rope type "yarn"`:       {"config.json", replacing(`"rope_scaling":{}`, `"rope_scaling":{"type":"yarn"}`)},
		"line 3: invalid":        {"config.json", holding([]byte("\ufeff{\r\n\"a\": 1,\r\n}"))},
		"unexpected end":         {"config.json", func(b []byte) []byte { return b[:20] }},
	} {
		dir := writeModel(t, small, float32Type, 2)
		path := filepath.Join(dir, c.file)
		if c.edit == nil {
			testdev.OK(t, os.Remove(path))
		} else {
			testdev.OK(t, os.WriteFile(path, c.edit(testdev.Must(os.ReadFile(path))(t)), 0o600))
		}
		_, err := generate(t.Context(), options{dir: dir, backend: "sim", tokens: 1}, []int{1}, func(int) error { return nil })
		if !errors.Is(err, errModel) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestConfigAsOthersSaveIt(t *testing.T) {
	dir := t.TempDir()
	text := "\ufeff{\r\n" + `"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
		"num_attention_heads": 2, "head_dim": null, "quantization_config": null, "num_beams": 1.0, "pruned_heads": { },
		"eos_token_id": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}` + "\r\n"
	testdev.OK(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
	if c := testdev.Must(readConfig(dir))(t); c.KeyHeads != 2 || c.HeadSize != 4 || c.Rope.Theta != 5e5 || !slices.Equal(c.EOS, tokens{2}) {
		t.Errorf("got %+v", c)
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(withHeader(`{"__metadata__":{"format":"pt"},"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},"b":{"dtype":"I8","data_offsets":[12,13]}}`, 13))
	f.Fuzz(func(t *testing.T, file []byte) {
		all, _ := readHeader(bytes.NewReader(file), int64(len(file)))
		end := int64(8)
		for _, tensor := range all {
			if tensor.offset < end || tensor.size < 0 || tensor.offset+tensor.size > int64(len(file)) {
				t.Fatalf("%+v lies before byte %d or past the end", tensor, end)
			}
			end = tensor.offset + tensor.size
		}
	})
}
